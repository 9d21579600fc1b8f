//! Machines with two disks, and what the tests ask of them.

use std::fs::{self, File};
use std::path::PathBuf;

use ashlar_disk::{ESP_SIZE, ESP_START, Table};
use ashlar_formats::storage::{MirrorState, MirrorStatus};
use ashlar_formats::units::{GIB, MIB};
use ashlar_qemu_tests::{Bus, Drive, Guest, Image, Vm, eventually, shell, succeed};

/// Leaves about 300 MiB for the state volume.
pub const DISK_SIZE: u64 = GIB;

pub fn first() -> Image {
    Image::with("update-1", "disk.slot_size = '96MiB'")
}

pub fn second() -> PathBuf {
    let image = Image::with("update-2", "version = '2'\n");
    image.build("update");
    image.out("test.update")
}

/// The image on the disk "a", and a blank disk "b".
pub fn one_of_two(bus: Bus) -> Vm {
    let image = first();
    let mut vm = Vm::diskless(&image);
    vm.add_copy("a", &image.out("test.raw"), DISK_SIZE, bus).boot_order = Some(1);
    vm.add_blank("b", DISK_SIZE, bus).boot_order = Some(2);
    vm
}

/// Leaves only these disks in the machine. Firmware tries them in this order.
pub fn plug(vm: &mut Vm, serials: &str) {
    let drive = |(order, serial): (u32, &str)| Drive {
        path: vm.path(&format!("{serial}.raw")),
        bus: Bus::Virtio,
        sector_size: 512,
        serial: serial.into(),
        boot_order: Some(order),
    };
    vm.drives = (1..).zip(serials.split(' ')).map(drive).collect();
}

pub fn host(vm: &Vm, script: &str) -> String {
    succeed(&mut shell(vm.folder.path(), script))
}

pub fn node(guest: &Guest, line: &str) -> String {
    succeed(&mut guest.node(&line.split(' ').collect::<Vec<_>>()))
}

#[track_caller]
pub fn assert_refused(guest: &Guest, line: &str, cause: &str) {
    let output = guest.node(&line.split(' ').collect::<Vec<_>>()).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{line}: {output:?}");
    assert_has(&String::from_utf8_lossy(&output.stderr), cause);
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

pub fn apply(vm: &Vm, guest: &Guest, config: &str) {
    fs::write(vm.path("applied.toml"), format!("roles = ['probe']\n{config}")).unwrap();
    node(guest, &format!("apply {}", vm.path("applied.toml").display()));
}

pub fn monitor(guest: &Guest, line: &str) {
    let answer = guest.qemu.monitor_line(line).unwrap();
    assert!(["", "OK"].contains(&answer.trim()), "{line}: {answer}");
}

/// Of a data disk's mirror, or without a name of the system's.
pub fn until(guest: &Guest, volume: Option<&str>, holds: impl Fn(&MirrorStatus) -> bool) -> MirrorStatus {
    eventually("a state of the mirror", || {
        let mirror = guest.status().storage.mirror_of(volume).cloned().filter(&holds);
        if mirror.is_none() {
            // Each look costs the guest a handshake.
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        mirror
    })
}

pub fn until_state(guest: &Guest, state: MirrorState) -> MirrorStatus {
    until(guest, None, |mirror| mirror.state == state)
}

pub fn checksums(vm: &Vm, disks: &str) -> String {
    host(vm, &format!("cksum {disks}"))
}

/// Copies the disk's half to the file `SERIAL.half`, and gives what mdadm says of it.
pub fn examine(vm: &Vm, serial: &str) -> String {
    let table = Table::read(&mut File::open(vm.path(&format!("{serial}.raw"))).unwrap(), 512).unwrap();
    let half = table.half().unwrap();
    let said = host(
        vm,
        &format!(
            "sgdisk -v {serial}.raw | grep 'No problems found'
             dd if={serial}.raw of={serial}.half bs=1M iflag=skip_bytes,count_bytes skip={} count={} conv=sparse
             mdadm --examine {serial}.half",
            half.start, half.size
        ),
    );
    ["Raid Level : raid1", "Internal Bitmap", "- correct"]
        .into_iter()
        .for_each(|part| assert_has(&said, part));
    said
}

/// Judges the two disks of a stopped machine: each half by mdadm, and each ESP by fsck.fat and mtools.
pub fn assert_alike(vm: &Vm, [a, b]: [&str; 2]) {
    for serial in [a, b] {
        assert_has(&examine(vm, serial), "Array State : AA");
        let (skip, count) = (ESP_START / MIB, ESP_SIZE / MIB);
        host(
            vm,
            &format!(
                "dd if={serial}.raw of=esp bs=1M skip={skip} count={count} conv=sparse; fsck.fat -n esp
                 rm -rf {serial}.esp; mkdir {serial}.esp; mcopy -s -i esp ::/EFI ::/ashlar ::/loader {serial}.esp"
            ),
        );
    }
    let size = fs::metadata(vm.path(&format!("{a}.half"))).unwrap().len() - ashlar_disk::md::RESERVE;
    host(vm, &format!("cmp -n {size} {a}.half {b}.half; diff -r {a}.esp {b}.esp"));
}

/// What `cryptsetup` makes of a half that [`examine`] has copied, with the recovery key from that disk alone.
pub fn assert_opens_on_the_host(vm: &Vm, serial: &str) {
    let key =
        succeed(vm.ashlar().args(["node", "recovery-key", "--from"]).arg(vm.path(&format!("{serial}.raw"))));
    host(vm, &format!("printf %s {} | cryptsetup open --test-passphrase -d - {serial}.half", key.trim()));
}
