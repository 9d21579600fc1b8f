//! The first card with an option ROM, whose signer the firmware measures into PCR 7.
//!
//! OVMF starts a card's ROM without verifying it, so no card changes its PCR 7. It does verify a driver that a
//! `Driver####` entry names. That leaves the events that a server logs for a ROM: the signer in PCR 7, and then the
//! image in PCR 2.

use std::fs;

use ashlar_formats::storage::VolumeState;
use ashlar_qemu_tests::{Guest, Image, Vm, shell, succeed};

use crate::nvram;

/// Puts a boot service driver that only returns on the ESP.
const ADD_DRIVER: &str = r"printf '.globl start\nstart: xor %%eax, %%eax; ret\n' | as -o card.o
    ld -m i386pep --subsystem 11 --entry start --image-base 0 --strip-all -o unsigned.efi card.o
    sbsign --key $KEYS/KEK.key --cert $KEYS/KEK.crt --output card.efi unsigned.efi
    mcopy -i system.raw@@1M card.efi ::/card.efi";

fn drivers_in_event_log(vm: &Vm, guest: &mut Guest) -> usize {
    let log = guest.sh("base64 /sys/kernel/security/tpm0/binary_bios_measurements");
    fs::write(vm.path("log.base64"), log).unwrap();
    let events = succeed(&mut shell(vm.folder.path(), "base64 -d log.base64 >log; tpm2_eventlog log"));
    events.matches("PCRIndex: 2\n  EventType: EV_EFI_BOOT_SERVICES_DRIVER").count()
}

#[test]
fn long_a_node_that_a_cards_driver_has_locked_names_its_signer() {
    let card_maker = Image::foreign("standard", "");
    let mut vm = Vm::new(&Image::standard());
    nvram::enrol(&vm, "db", &card_maker, "KEK.crt");
    // No one has signed this ROM. If OVMF ever refuses it, this test can use a real card.
    vm.add(&["-device", "e1000,romfile=efi-e1000.rom"]);
    let mut guest = vm.boot_ready();
    let status = guest.status();
    assert!(status.boot.secure_boot && status.storage.encrypted, "{status:?}");
    assert_eq!(drivers_in_event_log(&vm, &mut guest), 1);
    guest.power_off();

    succeed(shell(vm.folder.path(), ADD_DRIVER).env("KEYS", card_maker.dir.join("keys")));
    nvram::load_driver(&vm, "\\card.efi");
    let mut guest = vm.boot();
    let event = "locked: the firmware has started a card's option ROM, signed by \"test KEK\" (PCR 7)";
    let cause = guest.failed();
    assert!(cause.contains(event) && cause.contains("ashlar node unlock"), "{cause}");
    assert_eq!(guest.status().storage.state, VolumeState::Locked);

    succeed(&mut guest.node(&["unlock"]));
    guest.ready();
    assert_eq!(drivers_in_event_log(&vm, &mut guest), 2);
}
