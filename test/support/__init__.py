"""What the tests share.  Most work on a table `items` whose column `v` has an index `items_idx`."""
