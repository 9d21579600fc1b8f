//! Firmware that would not start the installed system. The installer says so, and writes nothing.

use std::fs;
use std::os::unix::fs::MetadataExt;

use ashlar_formats::units::GIB;
use ashlar_qemu_tests::{Boot, Bus, Guest, Image, Running, Vm, eventually, shell, succeed};
use ashlar_vm::{disk, variables};

use crate::nvram;

/// A machine with a blank disk, and the installer on a USB stick or a CD.
fn machine(medium: Bus) -> Vm {
    let image = Image::with("usb-stick", "kernel.boot_modules = ['xhci-pci', 'usb-storage']");
    let (format, file) =
        if medium == Bus::Cd { ("iso", "test.iso") } else { ("installer", "test-installer.raw") };
    image.build(format);
    let mut vm = Vm::diskless(&image);
    vm.machine.tpm = false;
    vm.add_copy("medium", &image.out(file), 0, medium).boot_order = Some(1);
    vm.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(2);
    vm
}

fn is_untouched(vm: &Vm, disk: &str) -> bool {
    fs::metadata(vm.path(disk)).unwrap().blocks() == 0
}

#[track_caller]
fn assert_refuses(vm: &Vm, guest: &mut Guest, cause: &str) {
    let refusal = guest.failed();
    assert!(refusal.contains(cause), "{refusal}");
    let status = guest.status();
    assert!(status.failures.values().any(|failure| failure.contains(cause)), "{status:?}");
    assert!(is_untouched(vm, "target.raw"));
}

/// Neither can start the CD itself, so QEMU loads the kernel, as another system's boot loader could.
#[test]
fn long_the_installer_refuses_a_bios_and_32_bit_uefi() {
    let mut vm = machine(Bus::Cd);
    succeed(&mut shell(
        vm.folder.path(),
        "xorriso -osirrox on -indev medium.raw -extract /EFI/BOOT/BOOTX64.EFI uki",
    ));
    disk::unpack_uki(&vm.path("uki"), vm.folder.path()).unwrap();
    vm.machine.boot = Boot::Direct;
    assert_refuses(&vm, &mut vm.boot(), "started without UEFI; turn legacy boot (CSM) off");

    fs::copy("/usr/share/OVMF/OVMF32_VARS_4M.fd", vm.path(variables::FILE)).unwrap();
    vm.add(&["-machine", "smm=on", "-global", "ICH9-LPC.disable_s3=1"]);
    vm.add(&["-drive", "if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF32_CODE_4M.secboot.fd"]);
    vm.add(&["-drive", &format!("if=pflash,format=raw,file={}", variables::FILE)]);
    assert_refuses(&vm, &mut vm.boot(), "the firmware is 32-bit UEFI");
}

fn await_question(guest: &mut Guest) {
    guest.expect("type the name");
    eventually("the question", || guest.status().installer.filter(|it| !it.question.is_empty()));
}

#[test]
fn long_a_stick_is_answered_from_a_desk_and_installs_only_once_nvram_has_room() {
    let mut vm = machine(Bus::Usb);
    vm.add_blank("spare", 8 * GIB, Bus::Virtio);
    // The firmware makes its own variables first.
    vm.boot().expect("starting Boot");
    fs::copy(vm.path(variables::FILE), vm.path("roomy.fd")).unwrap();
    nvram::fill(&vm, 2048);

    let mut guest = vm.boot();
    await_question(&mut guest);
    for (command, parts) in [
        (&["status"][..], ["waiting for `ashlar node answer`", "serial target): blank"]),
        (&["disks"], ["spare", "medium"]),
        (&["logs", "init"], ["Secure Boot on", "installer: this machine has these disks"]),
    ] {
        let said = succeed(&mut guest.node(command));
        assert!(parts.iter().all(|part| said.contains(part)), "{said}");
    }
    Running::start(&mut guest.node(&["answer", "wipe", "sda"])).fails("the installer's own medium");
    succeed(&mut guest.node(&["answer", "vda"]));
    assert_refuses(&vm, &mut guest, "the firmware cannot store a boot entry");
    succeed(&mut guest.node(&["poweroff"]));
    guest.wait_until_off();

    fs::copy(vm.path("roomy.fd"), vm.path(variables::FILE)).unwrap();
    let mut guest = vm.boot();
    await_question(&mut guest);
    succeed(&mut guest.node(&["answer", "vda"]));
    assert!(guest.expect("restarting into").contains("serial target)"));
    drop(guest);
    succeed(vm.ashlar().arg("verify").arg(vm.path("target.raw")));
    assert!(is_untouched(&vm, "spare.raw"));
}
