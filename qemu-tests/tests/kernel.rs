//! The kernel that is compiled from source.

use std::fs;

use ashlar_qemu_tests::{Image, Vm, ashlar, shell, succeed};

#[test]
fn long_a_kernel_from_source_runs_a_node_and_a_lost_option_is_refused() {
    let image = Image::with("source", "kernel.source = true");
    let vm = Vm::new(&image);
    let mut guest = vm.boot_ready();
    let status = guest.status();
    assert!(
        status.boot.kernel.ends_with("-ashlar") && status.boot.secure_boot && status.storage.encrypted,
        "{status:?}"
    );
    assert!(!status.network.addresses.is_empty());
    guest.sh("echo kept >/var/file; unshare -mnpUf true; [ ! -e /proc/modules ]; dmesg | grep 'locked down'");
    guest.power_off();
    assert_eq!(vm.boot_ready().sh("cat /var/file"), "kept");

    fs::write(vm.path("mine.config"), "\u{feff}CONFIG_MINIX_FS=y\r\nCONFIG_XFS_QUOTA=y\r\n").unwrap();
    let share = format!("{}:/shared:ro", vm.folder.path().display());
    let said =
        succeed(vm.ashlar().args(["run", "--fast", "--share", &share, "--", "cat", "/shared/mine.config"]));
    assert!(said.contains("MINIX"), "{said}");

    let manifest = "name = 'test'\nversion = '1'\nkernel = { source = true, config = ['mine.config'] }";
    fs::write(vm.path("ashlar.toml"), manifest).unwrap();
    let refusal =
        ashlar(vm.folder.path()).arg("-C").arg(vm.folder.path()).arg("build").output().unwrap().stderr;
    let refusal = String::from_utf8_lossy(&refusal);
    assert!(refusal.contains("mine.config:2: CONFIG_XFS_QUOTA=y came out as n"), "{refusal}");
}

/// Two compiles, in two caches. The whole disks are compared, and the kernel is in them.
#[test]
fn long_a_kernel_compiled_again_elsewhere_gives_the_same_image() {
    let first = Image::with("source", "kernel.source = true");
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let script = r#"
        umask 077; mkdir again; cp -r "$FIRST"/keys "$FIRST"/ashlar.* again
        XDG_CACHE_HOME=$PWD/another/cache TZ=Asia/Kolkata LC_ALL=C USER=other KCFLAGS=-O1 RAYON_NUM_THREADS=$(($(nproc) + 1)) \
            ashlar -C again build --locked 2>&1 | tee log
        grep -q 'Compiling the kernel' log
        cmp "$FIRST"/out/test.efi again/out/test.efi
        cmp "$FIRST"/out/test.raw again/out/test.raw"#;
    succeed(shell(folder.path(), script).env("FIRST", &first.dir));
}
