"""The baselines that anybody can write: attention as matrix products on an array library's BLAS."""
