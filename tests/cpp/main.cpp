#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
// A crash is left to the sanitizers, which say where it happened.
#define DOCTEST_CONFIG_NO_POSIX_SIGNALS
#include <doctest/doctest.h>
