# Each target installs what it needs first.

export PATH := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ashlar-tools/bin:$(PATH):/usr/sbin:/sbin
TARGET := $(or $(CARGO_TARGET_DIR),target)

# Someone at a terminal gets a node that runs until Ctrl-C. A script gets one that is checked and stopped.
.PHONY: run
run:
	scripts/setup run
	cargo build --locked --package ashlar
	scripts/run-example $(TARGET)/debug/ashlar

.PHONY: test
test: test-node
	cargo nextest run --locked --workspace --filterset 'not package(ashlar-init)'

.PHONY: check
check: lint test-node
	cargo nextest run --locked --workspace --filterset 'not package(ashlar-init) and not package(ashlar-qemu-tests)'

# Built with the whole workspace, these would get the strict parser of the host's programs, which no node runs.
.PHONY: test-node
test-node: test-build
	cargo nextest run --locked --package ashlar-init --package ashlar-formats

.PHONY: test-long
test-long: test-build
	scripts/test-tools long
	cargo nextest run --locked --workspace --profile long
	scripts/fuzz

.PHONY: test-build
test-build:
	scripts/setup test
	cargo build --locked --workspace --all-targets

.PHONY: lint
lint:
	scripts/setup test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run scripts/* cli/tests/kubernetes/*.sh qemu-tests/benches/*.sh qemu-tests/tests/kubernetes/shop/*.sh qemu-tests/benches/peers/by-hand qemu-tests/benches/peers/in-debian

.PHONY: dist
dist:
	scripts/setup run
	cargo build --locked --release --package ashlar
	scripts/dist $(TARGET)/release/ashlar $(TARGET)/dist

.PHONY: bench
bench:
	scripts/setup bench
	cargo build --locked --release --workspace --bin ashlar --bin ashlar-role-manager --example netboot_clients
	cargo bench --locked --workspace --bench figures --bench applications --bench peers --bench cluster --bench many_statuses --bench first_pod --bench update_memory
	ASHLAR=$(TARGET)/release/ashlar scripts/bench-flash
	$(TARGET)/release/examples/netboot_clients $(TARGET)/release/ashlar examples/web
