// What a backward pass needs of a query's whole row.
#include "terms.cuh"

struct Statistics {
  Sum lse;    // in the unit of the scores
  Sum delta;  // the output times its gradient
};
