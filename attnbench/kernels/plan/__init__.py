"""Plans that both backends share: windows of rows, and pieces of long rows."""
