//! A machine with a dead clock battery, no time server, and a kernel that panics.

use std::process::Command;

use ashlar_formats::image::{API_PORT, INFO_PATH, ImageInfo};
use ashlar_formats::network::ClockSource;
use ashlar_qemu_tests::{Boot, Guest, Image, Vm, succeed};

const PANIC: &str = "pstore: [";
const YEAR: u64 = 365 * 86_400;

fn seconds(guest: &mut Guest, script: &str) -> u64 {
    guest.sh(script).parse().unwrap()
}

#[test]
fn time_and_a_panics_last_words_outlive_the_boot() {
    let mut vm = Vm::new(&Image::standard());
    vm.add(&["-rtc", "base=2000-01-01"]);
    vm.skip_firmware();

    let mut guest = vm.boot_ready();
    let epoch = serde_json::from_str::<ImageInfo>(&guest.sh(&format!("cat {INFO_PATH}"))).unwrap().epoch;
    assert!((epoch..epoch + 3600).contains(&seconds(&mut guest, "date +%s")));
    let clock = guest.status().clock;
    assert_eq!((clock.source, clock.synchronised), (ClockSource::ImageEpoch, false));
    assert!(clock.detail.unwrap().contains("names a time server"));
    let certificate =
        format!("openssl s_client -connect {} | openssl x509 -noout -startdate", guest.port(API_PORT));
    assert_eq!(
        succeed(Command::new("sh").args(["-c", &certificate])),
        "notBefore=Jan  1 00:00:00 1970 GMT\n"
    );
    guest.sh(&format!("date -s @{}", epoch + YEAR));
    guest.power_off();

    // Only firmware has somewhere to keep a panic.
    vm.machine.boot = Boot::Firmware;
    let mut guest = vm.boot_ready();
    assert_eq!(guest.status().clock.source, ClockSource::Saved);
    assert!((epoch + YEAR..epoch + YEAR + 3600).contains(&seconds(&mut guest, "date +%s")));
    let kernel_log = |guest: &Guest| succeed(&mut guest.node(&["logs", "kernel"]));
    assert!(!kernel_log(&guest).contains(PANIC));

    guest.sh("echo 1 > /proc/sys/kernel/panic; echo '<2>last words' > /dev/kmsg");
    guest.sh("(sleep 3; echo c > /proc/sysrq-trigger) >/dev/null 2>&1 &");
    guest.expect("Kernel panic");
    guest.expect("Kernel Offset");
    guest.ready();
    guest.sh("for try in $(seq 90); do grep -q pstore /proc/mounts && [ -z \"$(ls /sys/fs/pstore)\" ] && exit; sleep 1; done; false");
    guest.sh("grep -rq 'pstore: .*Kernel panic' /var/log");
    let log = kernel_log(&guest);
    let place =
        |words| log.lines().position(|line| line.contains(PANIC) && line.contains(words)).expect(&log);
    assert!(place("last words") < place("Kernel panic") && place("Kernel panic") < place("Kernel Offset"));
    assert!(seconds(&mut guest, "date +%s") >= epoch + YEAR);
}
