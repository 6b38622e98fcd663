# Fails if the OBJECTS of the instruction set ISA hold code that a host without it could run: a
# function that the linker may share with other objects, or a static initializer.
# See Note [No shared code in wide objects].
execute_process(COMMAND ${NM} --defined-only ${OBJECTS} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(LENGTH ${ISA} length)
# The namespace in a mangled name. A repeated softnpu::kernels is shortened to the likes of S0_.
set(own "(7kernels|S[0-9A-Z]*_)${length}${ISA}")
if(NOT symbols MATCHES " T _ZN7softnpu${own}")
  message(FATAL_ERROR "${NM} lists no kernel of ${ISA}")
endif()
string(REGEX MATCHALL " [TW] [^\n]+|_GLOBAL__sub_I[^\n]+" shared "${symbols}")
# clang's helper only calls std::terminate.
list(FILTER shared EXCLUDE REGEX "^ [TW] (.*${own}|__clang_call_terminate$)")
if(shared)
  list(JOIN shared "\n " shared)
  message(FATAL_ERROR "Code built for ${ISA} could run on a host without it:\n ${shared}")
endif()
