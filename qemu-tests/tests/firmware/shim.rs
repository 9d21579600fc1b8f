//! `shim = true`, on a machine with Microsoft's keys.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use ashlar_formats::shim::ROOT_SHIM;
use ashlar_formats::units::GIB;
use ashlar_qemu_tests::{Bus, Guest, Image, Network, Running, Vm, eventually, shell, succeed};
use ashlar_uefi::Pe;

use crate::nvram::{self, LOADER, wide};
use crate::site::{ip, isolated};

fn first() -> Image {
    Image::with("shim-1", "secure_boot.shim = true")
}

fn second() -> Image {
    Image::with("shim-2", "version = '2'\nsecure_boot.shim = true")
}

fn update(guest: &Guest, image: &Image) -> Command {
    image.build("update");
    let mut command = guest.node(&["update"]);
    command.arg(image.out("test.update"));
    command
}

fn host(vm: &Vm, script: &str) {
    succeed(&mut shell(vm.folder.path(), script));
}

fn assert_runs_sealed(guest: &mut Guest, version: &str) {
    let status = guest.status();
    assert!(status.version == version && status.boot.secure_boot && status.storage.encrypted, "{status:?}");
    assert!(status.storage.warnings.is_empty() && status.warnings.is_empty(), "{status:?}");
    assert_eq!(guest.sh("cat /var/marker"), "intact");
}

/// Shim's dialogs end no line.
fn assert_shim_refuses(guest: &Guest) {
    eventually("shim's verdict", || {
        let console = guest.console();
        assert!(!console.contains("ashlar:"), "it was started");
        console.contains("Verification failed").then_some(())
    });
}

#[test]
fn a_factory_machine_with_the_mok_installs_updates_and_rolls_back() {
    let image = first();
    image.build("installer");
    let mut vm = Vm::diskless(&image);
    nvram::from_factory(&vm);
    vm.add_copy("stick", &image.out("test-installer.raw"), 0, Bus::Virtio).boot_order = Some(1);
    vm.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(2);
    assert_shim_refuses(&vm.boot());

    nvram::enrol(&vm, "mok", &image, "db.crt");
    // What another system's systemd-boot has left must neither stop a boot nor choose a version.
    let leftovers = [
        ("LoaderConfigTimeout", "menu-force"),
        ("LoaderEntryDefault", "ashlar-1.efi"),
        ("LoaderEntryOneShot", "auto-reboot-to-firmware-setup"),
    ];
    nvram::set(&vm, LOADER, &leftovers.map(|(name, value)| (name, wide(value))));
    let mut guest = vm.boot();
    guest.expect("restarting into");
    drop(guest);
    vm.drives.remove(0);

    let mut guest = vm.boot_ready();
    guest.sh("echo intact >/var/marker; sync");
    assert_runs_sealed(&mut guest, "1");
    succeed(&mut update(&guest, &second()));
    assert_runs_sealed(&mut guest, "2");
    succeed(&mut guest.node(&["rollback"]));
    assert_runs_sealed(&mut guest, "1");
    for (name, value) in leftovers {
        assert_eq!(guest.sh(&format!("tr -cd ' -~' </sys/firmware/efi/efivars/{name}-{LOADER}")), value);
    }
    guest.power_off();
    succeed(vm.ashlar().arg("verify").arg(vm.path("target.raw")));

    let mut uki = fs::read(image.out("test.efi")).unwrap();
    let word = uki.windows(8).position(|bytes| bytes == b"panic=10").unwrap();
    uki[word + 6] = b'2';
    fs::write(vm.path("uki"), uki).unwrap();
    host(&vm, "mcopy -i target.raw@@1M uki ::/EFI/Linux/ashlar-9.efi");
    assert_shim_refuses(&vm.boot());
}

/// Debian's shim with a later SBAT level.
fn later_shim(vm: &Vm, signer: &Image, name: &str) -> PathBuf {
    changed_shim(vm, signer, name, |bytes| {
        let levels = Pe::parse(bytes.to_vec()).unwrap().section(".sbatlevel").unwrap().to_vec();
        let automatic = bytes.windows(levels.len()).position(|window| window == levels).unwrap() + 12;
        let level = "sbat,1,2999010100";
        bytes[automatic..][..level.len()].copy_from_slice(level.as_bytes());
    })
}

/// Debian's shim after `change`, signed by `signer`'s KEK in place of Microsoft.
fn changed_shim(vm: &Vm, signer: &Image, name: &str, change: fn(&mut [u8])) -> PathBuf {
    host(vm, "mcopy -n -i system.raw@@1M ::/EFI/BOOT/BOOTX64.EFI shim");
    let mut bytes = fs::read(vm.path("shim")).unwrap();
    change(&mut bytes);
    fs::write(vm.path("shim"), bytes).unwrap();
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let script = "while sbverify --list shim | grep '^signature'; do sbattach --remove shim; done
                  sbsign --key \"$KEYS/KEK.key\" --cert \"$KEYS/KEK.crt\" --output \"$OUT\" shim";
    succeed(shell(vm.folder.path(), script).env("KEYS", signer.dir.join("keys")).env("OUT", &path));
    path
}

fn with_shim(version: &str, shim: &Path) -> Image {
    let manifest = format!(
        "version = '{version}'\nsecure_boot.shim = true\nfiles = [{{ from = {shim:?}, to = '{ROOT_SHIM}' }}]"
    );
    Image::with(&format!("shim-{version}"), &manifest)
}

#[test]
fn long_a_new_shim_is_resealed_for_and_another_mok_opens_nothing() {
    let (image, stranger) = (first(), Image::foreign("standard", ""));
    let vm = Vm::new(&image);
    nvram::from_factory(&vm);
    nvram::enrol(&vm, "db", &stranger, "KEK.crt");
    nvram::enrol(&vm, "mok", &image, "db.crt");
    nvram::enrol(&vm, "mok", &stranger, "db.crt");
    let unknown = with_shim("3", &later_shim(&vm, &image, "unknown-shim.efi"));
    let later = with_shim("4", &later_shim(&vm, &stranger, "later-shim.efi"));
    let other_key = Image::with("shim-other-key", "version = '9'\nsecure_boot.shim = true");
    for file in ["keys/db.key", "keys/db.crt"] {
        fs::copy(stranger.dir.join(file), other_key.dir.join(file)).unwrap();
    }

    let mut guest = vm.boot_ready();
    guest.sh("echo intact >/var/marker; sync");
    Running::start(&mut update(&guest, &other_key)).fails("the state volume would stay locked");
    succeed(&mut update(&guest, &unknown));
    let warning = eventually("a warning", || guest.status().warnings.into_values().next());
    assert!(warning.contains("shim is not in use: this machine's firmware would not start it"), "{warning}");

    succeed(&mut update(&guest, &later));
    guest.expect("shim is replaced by that of version 4");
    guest.power_off();
    succeed(vm.ashlar().arg("verify").arg(vm.path("system.raw")));
    nvram::boot_next(&vm, "\\EFI\\ashlar\\systemd-bootx64.efi", &[]);
    let mut guest = vm.boot_ready();
    assert!(guest.sh("cat /sys/firmware/efi/efivars/SbatLevelRT-*").contains("2999010100"));
    assert_runs_sealed(&mut guest, "4");
    guest.expect("the second copy of the boot loader is up to date");

    // Back to Microsoft's shim, which leaves the level where it is.
    succeed(update(&guest, &second()).arg("--allow-older"));
    guest.expect("shim is replaced by that of version 2");
    guest.power_off();
    nvram::boot_next(&vm, "\\EFI\\ashlar\\systemd-bootx64.efi", &[]);
    let mut guest = vm.boot_ready();
    assert_runs_sealed(&mut guest, "2");
    guest.power_off();

    // The very same UKI, so PCR 11 is the same, but another MOK vouches for it.
    let script = "cp \"$UKI\" uki; sbattach --remove uki
                  sbsign --key \"$KEYS/db.key\" --cert \"$KEYS/db.crt\" --output signed uki
                  mcopy -i system.raw@@1M signed ::/EFI/Linux/ashlar-9.efi";
    let mut sign = shell(vm.folder.path(), script);
    succeed(sign.env("UKI", second().out("test.efi")).env("KEYS", stranger.dir.join("keys")));
    let mut guest = vm.boot();
    let cause = guest.failed();
    assert!(
        cause.contains("locked: this boot has started a program signed by \"test db\" (PCR 7)"),
        "{cause}"
    );
}

/// Shim measures a MOK under the name of its list, so no node can predict PCR 7 under this one.
fn rename_mok_list(shim: &mut [u8]) {
    let (old, new) = (wide("MokListRT"), wide("MokListV2"));
    while let Some(at) = shim.windows(old.len()).position(|window| window == old) {
        shim[at..][..new.len()].copy_from_slice(&new);
    }
}

#[test]
fn long_a_node_that_a_new_shim_locks_goes_back_to_the_old_one() {
    let (image, stranger) = (first(), Image::foreign("standard", ""));
    let vm = Vm::new(&image);
    nvram::from_factory(&vm);
    nvram::enrol(&vm, "db", &stranger, "KEK.crt");
    nvram::enrol(&vm, "mok", &image, "db.crt");
    let surprising = with_shim("5", &changed_shim(&vm, &stranger, "surprising-shim.efi", rename_mok_list));

    let mut guest = vm.boot_ready();
    guest.sh("echo intact >/var/marker; sync");
    succeed(&mut update(&guest, &surprising));
    guest.expect("shim is replaced by that of version 5");
    guest.power_off();

    nvram::boot_next(&vm, "\\EFI\\ashlar\\systemd-bootx64.efi", &[]);
    let mut guest = vm.boot();
    assert!(guest.failed().contains("the state volume is locked"));
    guest.expect("ashlar: rebooting");
    guest.ready();
    assert!(guest.console().contains("locked under a new shim; rebooting through the old one"));
    assert_eq!(guest.sh("cat /var/marker"), "intact");
    let warning = eventually("a warning", || guest.status().warnings.into_values().next());
    assert!(warning.contains("the state volume stayed locked when it was tried"), "{warning}");
    guest.power_off();
    host(&vm, "mtype -i system.raw@@1M ::/EFI/ashlar/systemd-bootx64.efi >first");
    let original = format!("mtype -i '{}@@1M' ::/EFI/BOOT/BOOTX64.EFI", image.out("test.raw").display());
    host(&vm, &format!("{original} | cmp - first"));
}

#[test]
fn long_a_factory_machine_boots_the_cd_and_the_isos_copied_files() {
    let image = first();
    for is_cd in [true, false] {
        let mut vm = Vm::diskless(&image);
        vm.machine.tpm = false;
        if is_cd {
            image.build("iso");
            vm.add_copy("cd", &image.out("test.iso"), 0, Bus::Cd).boot_order = Some(1);
        } else {
            crate::add_copied_iso(&mut vm);
        }
        nvram::from_factory(&vm);
        nvram::enrol(&vm, "mok", &image, "db.crt");
        vm.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(2);
        let mut guest = vm.boot();
        guest.expect("Secure Boot on");
        guest.expect("restarting into");
    }
}

#[test]
fn long_a_factory_machine_boots_by_pxe() {
    boot_from_the_network(false);
}

#[test]
fn long_a_factory_machine_boots_by_http() {
    boot_from_the_network(true);
}

/// By PXE beside the site's DHCP server, or by HTTP with none.
fn boot_from_the_network(by_http: bool) {
    let built = || {
        first().build("netboot");
        first()
    };
    isolated(built, |site, other| {
        ip("link add switch up type bridge");
        ip("address add 10.0.1.1/24 dev switch");
        ip("tuntap add port mode tap");
        ip("link set port master switch up");
        let mut vm = Vm::diskless(&other.image);
        (vm.machine.network, vm.machine.tpm) = (Network::None, false);
        vm.add(&["-netdev", "tap,id=port,ifname=port,script=no,downscript=no"]);
        vm.add(&["-device", "virtio-net-pci,netdev=port,bootindex=1,romfile="]);
        nvram::from_factory(&vm);
        nvram::enrol(&vm, "mok", &other.image, "db.crt");
        let _dhcp = (!by_http).then(|| site.dnsmasq("dhcp-range=10.0.1.50,10.0.1.59 port=0"));
        for version in [4, 6].into_iter().filter(|_| by_http) {
            vm.add(&["-fw_cfg", &format!("name=opt/org.tianocore/IPv{version}PXESupport,string=no")]);
        }

        let script =
            "ip link add eth0 type veth peer name uplink netns 1; ip address add 10.0.1.2/24 dev eth0
                      ip link set eth0 up; nsenter --net=/proc/1/ns/net ip link set uplink master switch up
                      exec ashlar -C \"$PROJECT\" netboot --interface eth0 $OPTIONS";
        let mut server = shell(vm.folder.path(), "exec unshare --net bash -ec \"$SCRIPT\"");
        server.env("OPTIONS", if by_http { "--dhcp-range 10.0.1.80-10.0.1.80" } else { "" });
        server.env("SCRIPT", script).env("PROJECT", &other.image.dir);
        let mut server = server.stderr(File::create(vm.path("server.log")).unwrap()).spawn().unwrap();
        let log = || fs::read_to_string(vm.path("server.log")).unwrap();
        eventually("the server", || {
            assert!(!log().contains("error: "), "{}", log());
            log().contains("Serving").then_some(())
        });
        let mut guest = vm.boot();
        guest.expect("Secure Boot on");
        guest.ready();
        assert!(
            log().contains(if by_http { "boot.efi by HTTP" } else { "grubx64.efi by TFTP" }),
            "{}",
            log()
        );
        server.kill().and_then(|()| server.wait()).unwrap();
    });
}

#[test]
fn long_a_vm_boots_it_with_no_mok() {
    succeed(
        first()
            .ashlar(tempfile::tempdir().unwrap().path())
            .args(["run", "--", "sh", "-c"])
            .arg("ls /sys/firmware/efi/efivars/SbatLevelRT-* && grep -q ^/dev/dm-.*' /var ' /proc/mounts"),
    );
}
