//! The kernel that is compiled from source.

use std::fs;
use std::path::Path;

use ashlar_qemu_tests::{Image, Vm, succeed};

#[test]
fn long_a_kernel_from_source_takes_the_users_options_and_runs_a_node() {
    let fragment = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mine.config");
    fs::write(&fragment, "\u{feff}CONFIG_LOCALVERSION=\"-mine\"\r\n").unwrap();
    let config = serde_json::json!([fragment]);
    let image = Image::with("source", &format!("kernel = {{ source = true, config = {config} }}"));
    let vm = Vm::new(&image);
    let mut guest = vm.boot_ready();
    let status = guest.status();
    assert!(
        status.boot.kernel.ends_with("-mine") && status.boot.secure_boot && status.storage.encrypted,
        "{status:?}"
    );
    assert!(!status.network.addresses.is_empty());
    guest.sh("echo kept >/var/file; unshare -mnpUf true; [ ! -e /proc/modules ]; dmesg | grep 'locked down'");
    guest.power_off();
    assert_eq!(vm.boot_ready().sh("cat /var/file"), "kept");

    let share = format!("{}:/shared:ro", env!("CARGO_TARGET_TMPDIR"));
    let said =
        succeed(vm.ashlar().args(["run", "--fast", "--share", &share, "--", "cat", "/shared/mine.config"]));
    assert!(said.contains("-mine"), "{said}");
}
