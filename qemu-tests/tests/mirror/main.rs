//! Mirrored disks: made, lost, returned and replaced, with `mdadm` as the judge of what is written.

mod tools;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use ashlar_disk::{SLOT_A_START, Table};
use ashlar_formats::storage::MirrorState::{Degraded, Synced, Syncing};
use ashlar_formats::storage::{HalfState, VolumeState};
use ashlar_formats::units::{GIB, MIB};
use ashlar_qemu_tests::{Bus, Guest, Image, Vm, eventually, succeed};
use tools::*;

/// Syncs each line, and only then counts it in memory.
const WRITER: &str = "i=0; while [ ! -e /run/stop ]; do i=$((i+1))
    echo $i | dd of=/var/rows oflag=append conv=notrunc,fsync status=none || break; echo $i >>/run/synced; done
    touch /run/stopped";
const READ_ROOT: &str =
    "echo 3 >/proc/sys/vm/drop_caches; cat /usr/lib/ashlar/role-manager /usr/sbin/* | md5sum";

fn write(guest: &mut Guest, word: &str) {
    guest.sh(&format!("echo {word} >>/var/words; sync"));
}

#[track_caller]
fn assert_runs(guest: &mut Guest, version: &str, words: &str) {
    let status = guest.status();
    assert_eq!((&*status.version, status.boot.secure_boot, status.storage.encrypted), (version, true, true));
    assert_eq!(guest.sh("echo $(cat /var/words)"), words);
}

#[test]
fn a_running_node_is_mirrored_and_loses_no_synced_write_with_its_boot_disk() {
    let mut vm = one_of_two(Bus::Scsi);
    let used = &vm.add_blank("used", DISK_SIZE, Bus::Virtio).path;
    File::options().write(true).open(used).unwrap().write_all_at(b"data", DISK_SIZE - MIB).unwrap();
    let untouched = fs::metadata(vm.path("used.raw")).unwrap().modified().unwrap();
    vm.give_config("roles = ['probe']\n[metrics]");
    let mut guest = vm.boot_ready();
    assert_eq!(
        (guest.status().storage.mirror, guest.sh("ls /sys/module | grep -c raid1; true")),
        (None, "0".into())
    );
    let root = guest.sh(READ_ROOT);
    let synced = |guest: &mut Guest| guest.sh("cat /run/synced | wc -l").parse::<u32>().unwrap();
    guest.sh(&format!("touch /run/synced; ({WRITER}) >/run/errors 2>&1 &"));

    assert_refused(&guest, "mirror add used", "holds unknown data, and is left as it is");
    assert_refused(&guest, "mirror add a --wipe", "it is in use");
    assert_has(&node(&guest, "mirror add b"), "synced: serial a in sync, serial b in sync");

    let services = guest.status().services;
    monitor(&guest, "device_del disk0");
    let before = synced(&mut guest);
    let cause = until_state(&guest, Degraded).cause.unwrap();
    assert!(cause.starts_with("serial a ") && cause.contains("leave serial b in"), "{cause}");
    eventually("more writes", || (synced(&mut guest) > before + 3).then_some(()));
    guest.sh("touch /run/stop; until [ -e /run/stopped ]; do sleep 0.2; done");
    assert_eq!(guest.sh(READ_ROOT), root);
    assert_eq!(guest.sh("cmp /var/rows /run/synced; cat /run/errors"), "");
    let status = guest.status();
    assert!(status.ready && status.services == services, "{status:?}");
    let metrics = guest.sh("wget -qO- http://127.0.0.1:9100/metrics");
    assert_has(&metrics, "ashlar_mirror_state{mount=\"/var\",state=\"degraded\"} 1");
    apply(&vm, &guest, "hostname = 'saved-on-b'");
    assert_eq!(guest.status().config.warnings, [""; 0]);
    drop(guest);

    assert_has(&examine(&vm, "a"), "Array State : AA");
    assert_has(&examine(&vm, "b"), "Array State : .A");
    assert_opens_on_the_host(&vm, "b");
    assert_has(&host(&vm, "mtype -i b.raw@@1M '::/ashlar/saved-config.*'"), "saved-on-b");
    assert_eq!(fs::metadata(vm.path("used.raw")).unwrap().modified().unwrap(), untouched);
}

#[test]
fn long_either_installed_disk_boots_alone_and_halves_that_differ_wait_for_the_owner() {
    let mut vm = Vm::diskless(&first());
    vm.add_blank("a", DISK_SIZE, Bus::Virtio).boot_order = Some(1);
    vm.add_blank("b", DISK_SIZE + 64 * MIB, Bus::Virtio).boot_order = Some(2);
    vm.add_blank("stick", GIB, Bus::Virtio).boot_order = Some(3);
    fs::write(vm.path("node.toml"), "roles = ['probe']\n[install]\nmirror = true").unwrap();
    succeed(
        vm.ashlar()
            .args(["flash", "--yes", "--node-config"])
            .args([vm.path("node.toml"), vm.path("stick.raw")]),
    );
    let update = second();
    let mut guest = vm.boot();
    assert_has(&guest.expect("installing test 1 on"), "serial a) and vdb");
    guest.ready();
    write(&mut guest, "both");
    let entries = guest.sh("cat /sys/firmware/efi/efivars/Boot0* | tr -cd ' -~'");
    assert_eq!(entries.matches("Ashlar test").count(), 2, "{entries}");
    apply(&vm, &guest, "hostname = 'saved'");
    node(&guest, &format!("update {}", update.display()));
    until_state(&guest, Synced);
    guest.power_off();
    assert_alike(&vm, ["a", "b"]);
    host(&vm, "test -e b.esp/EFI/Linux/ashlar-2.efi");

    plug(&mut vm, "b");
    let mut guest = vm.boot_ready();
    assert_runs(&mut guest, "2", "both");
    assert_eq!(guest.sh("hostname"), "saved");
    assert_has(&until_state(&guest, Degraded).cause.unwrap(), "serial a is missing");
    write(&mut guest, "b");
    guest.power_off();

    // This disk has missed a write, and only the firmware knows.
    plug(&mut vm, "a");
    let mut guest = vm.boot();
    assert_has(&guest.failed(), "serial a has older data");
    node(&guest, "mirror keep a --yes");
    guest.ready();
    assert_runs(&mut guest, "2", "both");
    write(&mut guest, "a");
    guest.power_off();

    plug(&mut vm, "a b");
    let halves = |vm: &Vm| {
        ["a", "b"].into_iter().for_each(|serial| drop(examine(vm, serial)));
        checksums(vm, "a.half b.half")
    };
    let before = halves(&vm);
    let mut guest = vm.boot();
    assert_has(&guest.failed(), "have each run alone");
    assert_refused(&guest, "mirror add b", "have each run alone");
    assert_refused(&guest, "mirror keep b", "give --yes");
    assert_eq!(halves(&vm), before);
    node(&guest, "mirror keep b --yes");
    guest.ready();
    assert_runs(&mut guest, "2", "both b");
    until_state(&guest, Synced);
    node(&guest, "rollback");
    assert_runs(&mut guest, "1", "both b");
    guest.power_off();
    assert_alike(&vm, ["a", "b"]);
}

#[test]
fn long_a_disk_that_was_away_brings_nothing_back_and_its_replacement_outlives_power_cuts() {
    let (mut vm, update) = (one_of_two(Bus::Virtio), second());
    let mut guest = vm.boot_ready();
    write(&mut guest, "old");
    node(&guest, "mirror add b");
    guest.power_off();

    plug(&mut vm, "a");
    let mut guest = vm.boot_ready();
    node(&guest, &format!("update {}", update.display()));
    apply(&vm, &guest, "hostname = 'new'");
    write(&mut guest, "new");
    guest.power_off();

    // Firmware prefers the disk that has only version 1.
    plug(&mut vm, "b a");
    let mut guest = vm.boot();
    guest.expect("had another version than its mirror; restarting");
    guest.ready();
    assert!(!guest.console().contains("test 1,"));
    assert_runs(&mut guest, "2", "old new");
    until_state(&guest, Synced);
    guest.power_off();
    assert_alike(&vm, ["a", "b"]);

    vm.add_blank("c", DISK_SIZE, Bus::Virtio);
    plug(&mut vm, "b c");
    let mut guest = vm.boot_ready();
    assert_eq!(guest.sh("hostname; echo 4000 >/proc/sys/dev/raid/speed_limit_max"), "new");
    node(&guest, "mirror add c --no-wait");
    until(&guest, None, |mirror| mirror.state == Syncing && mirror.percent > Some(10));
    write(&mut guest, "cut");
    drop(guest);
    assert_has(&examine(&vm, "c"), "Recovery Offset");

    // Now firmware prefers the disk that is not yet filled.
    plug(&mut vm, "c b");
    let mut guest = vm.boot();
    monitor(&guest, "block_set_io_throttle drive0 0 0 2000000 0 0 0");
    guest.ready();
    write(&mut guest, "again");
    until_state(&guest, Syncing);
    drop(guest);
    assert_has(&examine(&vm, "c"), "Recovery Offset");
    let guest = vm.boot_ready();
    until_state(&guest, Synced);
    guest.power_off();
    assert_alike(&vm, ["b", "c"]);

    plug(&mut vm, "c");
    let mut guest = vm.boot_ready();
    assert_runs(&mut guest, "2", "old new cut again");
    node(&guest, "rollback");
    assert_runs(&mut guest, "1", "old new cut again");
}

#[test]
fn long_plain_volumes_and_data_disks_are_mirrored_scrubbed_and_reset() {
    const DB: &str = "roles = ['probe']\n[[disks]]\nname = 'db'\nmatch.serial = 'd1'";
    let mut vm = one_of_two(Bus::Virtio);
    vm.skip_firmware();
    ["d1", "d2"].into_iter().for_each(|serial| _ = vm.add_blank(serial, 100 * MIB, Bus::Scsi));
    vm.give_config(DB);
    let mut guest = vm.boot_ready();
    guest.sh("echo state >/var/words; echo rows >/var/mnt/db/words");
    assert_refused(&guest, "mirror add d2", "too small");
    for line in ["mirror add b", "mirror add d2 --disk db"] {
        assert_has(&node(&guest, line), "the copy begins when you reboot");
        assert_refused(&guest, line, "reboot first");
    }
    guest.power_off();

    let mut guest = vm.boot_ready();
    until_state(&guest, Synced);
    until(&guest, Some("db"), |mirror| mirror.state == Synced);
    // The disk that the config names goes, and comes back.
    monitor(&guest, "device_del disk2");
    assert_has(&until(&guest, Some("db"), |mirror| mirror.state == Degraded).cause.unwrap(), "serial d1");
    guest.sh("echo more >>/var/mnt/db/words; sync");
    monitor(&guest, "drive_add 0 if=none,id=back,format=raw,file=d1.raw");
    monitor(&guest, "device_add scsi-hd,bus=bus2.0,drive=back,serial=d1");
    until(&guest, Some("db"), |mirror| mirror.state == Synced);
    assert!(guest.status().ready);

    // Bits rot in the idle end of one half, and in one disk's root.
    let b = File::options().read(true).write(true).open(vm.path("b.raw")).unwrap();
    let end = Table::read(&mut &b, 512).unwrap().half().unwrap().end();
    [end - 20 * MIB, SLOT_A_START + 5].into_iter().for_each(|place| b.write_all_at(b"rot", place).unwrap());
    node(&guest, "mirror scrub");
    let scrub = until(&guest, None, |mirror| mirror.last_scrub.is_some()).last_scrub.unwrap();
    assert!(scrub.mismatched_bytes > 0 && scrub.findings.len() == 1, "{scrub:?}");
    assert_has(&scrub.findings[0], "serial b) was repaired");
    assert_has(&node(&guest, "status"), "differ, which may be free space");
    guest.power_off();
    ["d1", "d2"].into_iter().for_each(|serial| assert_has(&examine(&vm, serial), "Array State : AA"));
    assert_eq!(host(&vm, "e2fsck -fn d1.half >&2; debugfs -R 'cat words' d1.half"), "rows\nmore\n");

    plug(&mut vm, "b a d2");
    let mut guest = vm.boot_ready();
    assert_eq!(guest.sh("echo $(cat /var/words /var/mnt/db/words)"), "state rows more");
    until(&guest, None, |mirror| mirror.last_scrub.is_some());
    node(&guest, "reset --yes --poweroff");
    guest.wait_until_off();

    plug(&mut vm, "b d1 d2");
    let mut guest = vm.boot_ready();
    assert_eq!(guest.status().storage.disks["db"].state, VolumeState::Mounted);
    assert_eq!(guest.sh("test ! -e /var/words && echo $(cat /var/mnt/db/words)"), "rows more");
    until_state(&guest, Degraded);
}

/// Here a disk stays in the machine and fails every request. Sectors have 4096 bytes.
#[test]
fn long_a_failing_disk_is_expelled_and_tries_are_counted_on_both() {
    let image = Image::with("mirror-4096", "disk = { slot_size = '96MiB', sector_size = 4096 }");
    let (mut vm, update) = (Vm::diskless(&image), second());
    vm.add_copy("a", &image.out("test.raw"), DISK_SIZE, Bus::Scsi).boot_order = Some(1);
    let b = vm.add_blank("b", DISK_SIZE, Bus::Scsi);
    (b.sector_size, b.boot_order) = (4096, Some(2));
    ["d1", "d2"].into_iter().for_each(|serial| _ = vm.add_blank(serial, 100 * MIB, Bus::Scsi));
    vm.give_config("roles = ['probe']\ninstall.mirror = true\n[[disks]]\nname = 'db'\nmatch.serial = 'd1'");
    let set_state = |guest: &mut Guest, serial: &str, state: &str| {
        let disks = guest.status().storage.mirror.unwrap().disks;
        let disk = disks.iter().find(|disk| disk.label() == serial).unwrap();
        guest.sh(&format!("echo {state} >/sys/block/{}/device/state", disk.name));
    };
    let ukis =
        |vm: &Vm| ["a", "b"].map(|it| host(vm, &format!("mdir -b -i {it}.raw@@1M ::/EFI/Linux | sort")));

    let mut guest = vm.boot_ready();
    assert_has(&guest.status().storage.warnings.concat(), "install.mirror is set");
    guest.sh("echo rows >/var/mnt/db/words");
    assert_refused(&guest, "mirror add d1 --disk db --wipe", "it is in use");
    node(&guest, "mirror add d2 --disk db");
    node(&guest, "mirror add b");
    let root = guest.sh(READ_ROOT);
    set_state(&mut guest, "a", "offline");
    write(&mut guest, "without-a");
    assert_has(&until_state(&guest, Degraded).cause.unwrap(), "serial a has failed");
    assert_eq!(guest.sh(READ_ROOT), root);
    node(&guest, &format!("update {} --stage", update.display()));
    set_state(&mut guest, "a", "running");
    assert_has(&node(&guest, "mirror add a"), "synced: serial b in sync, serial a in sync");
    set_state(&mut guest, "b", "offline");
    assert_eq!(guest.sh(READ_ROOT), root);
    write(&mut guest, "without-b");
    assert_has(&until_state(&guest, Degraded).cause.unwrap(), "serial b has failed");
    set_state(&mut guest, "b", "running");
    node(&guest, "mirror add b");
    guest.power_off();

    // The first try is from one disk, and is cut off. The second is from the other.
    let mut guest = vm.boot();
    guest.expect("version 2 is on trial");
    drop(guest);
    assert_eq!(ukis(&vm), ["::/EFI/Linux/ashlar-1.efi\n::/EFI/Linux/ashlar-2+1-1.efi\n"; 2]);
    (vm.drives[0].boot_order, vm.drives[1].boot_order) = (Some(2), Some(1));
    let mut guest = vm.boot();
    guest.expect("version 2 is kept");
    assert_runs(&mut guest, "2", "without-a without-b");
    until_state(&guest, Synced);
    assert_eq!(ukis(&vm), ["::/EFI/Linux/ashlar-1.efi\n::/EFI/Linux/ashlar-2.efi\n"; 2]);

    // Each half of the data disk runs alone, and the owner chooses while one of them is in use.
    let plug_in = |guest: &Guest, id: &str, bus: u32, serial: &str| {
        monitor(guest, &format!("drive_add 0 if=none,id=drive-{id},format=raw,file={serial}.raw"));
        monitor(
            guest,
            &format!("device_add scsi-hd,id={id},bus=bus{bus}.0,drive=drive-{id},serial={serial}"),
        );
    };
    until(&guest, Some("db"), |mirror| mirror.state == Synced);
    monitor(&guest, "device_del disk3");
    until(&guest, Some("db"), |mirror| mirror.state == Degraded);
    guest.sh("echo on-d1 >>/var/mnt/db/words; sync");
    monitor(&guest, "device_del disk2");
    until(&guest, Some("db"), |mirror| mirror.disks.is_empty());
    plug_in(&guest, "second", 3, "d2");
    until(&guest, Some("db"), |mirror| mirror.cause.as_ref().is_some_and(|it| it.contains("has older data")));
    node(&guest, "mirror keep d2 --yes");
    eventually("the services to be back", || guest.status().ready.then_some(()));
    plug_in(&guest, "first", 2, "d1");
    until(&guest, Some("db"), |mirror| mirror.disks.iter().any(|disk| disk.state == HalfState::Diverged));
    assert_refused(&guest, "mirror add d1 --disk db", "has run without the other disk");
    assert_refused(&guest, "mirror keep d1 --yes", "the node runs from");
    node(&guest, "mirror keep d2 --yes");
    until(&guest, Some("db"), |mirror| mirror.state == Synced);
    monitor(&guest, "device_del second");
    assert_eq!(guest.sh("echo 3 >/proc/sys/vm/drop_caches; cat /var/mnt/db/words"), "rows");
    assert!(guest.status().storage.disks["db"].encrypted);
}

#[test]
fn long_the_screen_names_the_lost_disk_and_another_machine_opens_the_other() {
    let mut vm = one_of_two(Bus::Scsi);
    vm.add(&["-device", "VGA"]);
    let mut guest = vm.boot_ready();
    write(&mut guest, "kept");
    node(&guest, "mirror add b");
    monitor(&guest, "device_del disk0");
    eventually("the screen to say so", || {
        let screen = guest.sh("tr -cd ' -~' </dev/vcs");
        (screen.contains("degraded") && screen.contains("serial a")).then_some(())
    });
    guest.power_off();

    let key = succeed(vm.ashlar().args(["node", "recovery-key", "--from"]).arg(vm.path("b.raw")));
    let mut other =
        Vm::new(&Image::foreign("mdadm", "packages = [{ deb = 'mdadm', take = ['/usr/sbin/mdadm'] }]"));
    other.add_copy("half", &vm.path("b.raw"), DISK_SIZE, Bus::Scsi);
    let read = format!(
        "/sbin/modprobe -q -- raid1; mdadm --assemble --run --readonly /dev/md/state /dev/sda4 >/dev/null
         printf %s {} | cryptsetup open --readonly --key-file - /dev/md/state half
         mkdir /run/half; mount -t ext4 -o ro,noload /dev/mapper/half /run/half; cat /run/half/words",
        key.trim()
    );
    assert_eq!(other.boot_ready().sh(&read), "kept");
}
