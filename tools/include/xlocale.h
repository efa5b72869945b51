/* Stands in for a header that glibc dropped, and conda-forge's PostgreSQL 18 still includes. */
#include <locale.h>
