# Tests of csrc/core. They need only a C++ compiler.
#
#   make           builds and runs them
#   make build     only builds them
#   make sanitize  runs them under the address, undefined-behaviour and thread sanitizers
#   make tidy      runs clang-tidy on csrc/core, and on csrc/torch if TORCH_FLAGS has its includes
#
# PGSDK_TEST_SCALE=20 tries 20 times the seeds, and 0.1 a tenth. PGSDK_TEST_FILTER=text runs the
# tests whose names hold the text, and PGSDK_TEST_SEED=7 replays one seed.

CSRC := ../..
OUT := $(CSRC)/../build/core-tests
CLANG_TIDY ?= clang-tidy
OBJDUMP ?= objdump

# As in the extension, the core is one unit, as parsing headers costs more than most files do.
KERNELS := core/reduce/codec core/reduce/reducer
sources = $(sort $(patsubst $(CSRC)/%.cpp,%,$(shell find $(CSRC)/$1 -name '*.cpp')))
CORE := $(filter-out $(KERNELS) core/tests/%,$(call sources,core))
# Only under such a name does clang's analyzer look into the files that a unit includes.
UNIT := $(OUT)/UnifiedSource.cpp
TESTS := $(patsubst %.cpp,core/tests/%,$(wildcard *.cpp))
# The other tests have one thread, and so nothing for the thread sanitizer to find.
THREADED := $(addprefix core/tests/,runner tensor call wiring link_test communicator_test bootstrap_test \
	thread_pool_test)

COMMON := -std=c++20 -I$(CSRC) -pthread -ffp-contract=off -fno-trapping-math -Wall -Wextra
plain_FLAGS := -O1
address_FLAGS := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
thread_FLAGS := -Og -g1 -fsanitize=thread
PRECOMPILED := standard.h
# The kernels are vectorized, as they are shipped, only at this level. Clang refuses a header that
# was precompiled at another.
$(KERNELS:%=$(OUT)/plain/%.o): private plain_FLAGS := -O3
$(KERNELS:%=$(OUT)/plain/%.o): private PRECOMPILED :=

export TSAN_OPTIONS ?= halt_on_error=1
export UBSAN_OPTIONS ?= print_stacktrace=1

.PHONY: plain build sanitize address thread tidy unfused always
plain address thread: %: $(OUT)/%/run
	$<
sanitize: address thread
build: $(OUT)/plain/run unfused

# A fused multiply-add would change results, in kernels that this CPU may not be able to run.
plain: unfused
unfused: $(OUT)/plain/core/reduce/reducer.o
	@$(OBJDUMP) -d $< > $(OUT)/plain/reducer.s
	@! grep -E '\s(v?fn?m(add|sub)|fc?ml[as])' $(OUT)/plain/reducer.s

tidy: $(if $(TORCH_FLAGS),tidy-torch) tidy-unit $(KERNELS:%=tidy/%)
# As one unit, the way they are built: torch's headers take most of the time.
tidy-torch:
	@mkdir -p $(OUT)
	@printf '#include "%s.cpp"  // NOLINT\n' $(call sources,torch) > $(OUT)/bindings.cpp
	$(CLANG_TIDY) --quiet $(OUT)/bindings.cpp -- $(COMMON) $(TORCH_FLAGS)
tidy-unit: $(UNIT)
	$(CLANG_TIDY) --quiet $< -- $(COMMON)
tidy/%:
	$(CLANG_TIDY) --quiet $(CSRC)/$*.cpp -- $(COMMON)

$(UNIT): always
	@mkdir -p $(@D)
	@printf '#include "%s.cpp"  // NOLINT\n' $(CORE) > $@.$$$$; cmp -s $@.$$$$ $@ || mv $@.$$$$ $@; rm -f $@.$$$$

# wiring.cpp says why these are wrapped.
define variant
$(OUT)/$1/run: $(patsubst %,$(OUT)/$1/%.o,unit $(KERNELS) $2)
	@$$(CXX) $$(COMMON) $$($1_FLAGS) $$^ -Wl,--wrap=mmap,--wrap=munmap,--wrap=sched_getcpu,--wrap=process_vm_readv,--wrap=_Znwm,--wrap=_Znam -o $$@
$(OUT)/$1/standard.h.gch: standard.h Makefile
	@mkdir -p $$(@D)
	@cp $$< $$(@D)
	@$$(CXX) $$(COMMON) $$($1_FLAGS) -x c++-header -c $$< -o $$@
$(OUT)/$1/unit.o: $(UNIT) Makefile
	@mkdir -p $$(@D)
	@echo "compiling the core ($1)"
	@$$(CXX) $$(COMMON) $$($1_FLAGS) -MMD -MP -c $$< -o $$@
$(OUT)/$1/%.o: $(CSRC)/%.cpp $(OUT)/$1/standard.h.gch
	@mkdir -p $$(@D)
	@echo "compiling $$* ($1)"
	@$$(CXX) $$(COMMON) $$($1_FLAGS) $$(PRECOMPILED:%=-include $(OUT)/$1/%) -MMD -MP -c $$< -o $$@
-include $(patsubst %,$(OUT)/$1/%.d,unit $(KERNELS) $2)
endef
$(eval $(call variant,plain,$(TESTS)))
$(eval $(call variant,address,$(TESTS)))
$(eval $(call variant,thread,$(THREADED)))
