//! Firmware that is not set up for us: Microsoft's keys, leftovers in NVRAM, a BIOS, and a stick made by copying files.

#[allow(dead_code)]
mod nvram;
mod option_rom;
mod refusals;
mod shim;
#[path = "../network/site.rs"]
#[allow(dead_code)]
mod site;

use std::fs;
use std::process::Command;

use ashlar_formats::units::GIB;
use ashlar_qemu_tests::{Boot, Bus, Image, Vm, eventually, shell, succeed};

/// Adds a stick with an MBR and one FAT32 partition, which holds the ISO's files.
fn add_copied_iso(vm: &mut Vm) {
    vm.image.build("iso");
    vm.add_blank("stick", GIB, Bus::Virtio).boot_order = Some(1);
    let script = "sgdisk -n 1:2048:0 -t 1:0700 stick.raw; sgdisk -m 1 stick.raw; mkfs.fat -F 32 --offset 2048 stick.raw 500000
                  xorriso -osirrox on -indev \"$ISO\" -extract / files; mcopy -s -i stick.raw@@1M files/* ::
                  chmod -R u+w files";
    succeed(shell(vm.folder.path(), script).env("ISO", vm.image.out("test.iso")));
}

#[test]
fn long_the_isos_files_on_fat_install_whatever_the_boot_entry_passes() {
    let mut vm = Vm::diskless(&Image::standard());
    vm.machine.tpm = false;
    add_copied_iso(&mut vm);
    vm.add_blank("target", 8 * GIB, Bus::Virtio).boot_order = Some(2);
    // Only without Secure Boot does the stub look at what it is passed.
    vm.enter_setup_mode();
    nvram::boot_next(&vm, "\\EFI\\BOOT\\BOOTX64.EFI", b"RC");
    let mut guest = vm.boot();
    assert!(guest.expect("starting Boot").contains("\"Vendor\""));
    guest.expect("loading the ISO's files from /dev/vda1");
    guest.expect("Secure Boot off");
    assert!(guest.expect("restarting into").contains("serial target)"));
    drop(guest);
    succeed(vm.ashlar().arg("verify").arg(vm.path("target.raw")));

    // A multi-boot stick's loader starts the UKI from the ISO, which the kernel then does not see.
    vm.drives.clear();
    ashlar_vm::disk::unpack_uki(&vm.path("files/EFI/BOOT/BOOTX64.EFI"), vm.folder.path()).unwrap();
    vm.machine.boot = Boot::Direct;
    vm.boot().expect("write it to a stick of its own");
}

#[test]
fn long_a_bios_says_that_uefi_is_needed_and_goes_on() {
    let image = Image::standard();
    image.build("iso");
    image.build("installer");
    let folder = tempfile::tempdir().unwrap();
    for (name, first) in [("test.raw", "virtio-blk-pci"), ("test-installer.raw", "usb-storage")] {
        let drive = |id: &str, name: &str| {
            format!("if=none,id={id},format=raw,readonly=on,file={}", image.out(name).display())
        };
        let words = format!(
            "-machine q35 -nodefaults -display none -serial file:{name}.serial -debugcon file:{name}.bios \
             -global isa-debugcon.iobase=0x402 -device qemu-xhci -device {first},drive=first,bootindex=1 \
             -device ide-cd,drive=cd,bootindex=2"
        );
        let mut qemu = Command::new("timeout");
        qemu.args(["300", "qemu-system-x86_64"]).args(words.split(' ')).current_dir(&folder);
        qemu.args(["-drive", &drive("first", name), "-drive", &drive("cd", "test.iso")]);
        let mut qemu = qemu.spawn().unwrap();
        let log = |kind| fs::read_to_string(folder.path().join(format!("{name}.{kind}"))).unwrap_or_default();
        eventually("the BIOS to run out of devices", || {
            log("bios").contains("No bootable device").then_some(())
        });
        let pid = rustix::process::Pid::from_child(&qemu);
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
        qemu.wait().unwrap();
        assert_eq!(log("serial").matches("UEFI is needed").count(), 2, "{name}: {}", log("bios"));
    }
}
