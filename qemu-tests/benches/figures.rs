//! Measures building, booting and idling, and prints the tables of docs/performance.md.
//!
//! The kinds of boot take turns, so that a slow spell of the host falls on all of them alike.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use ashlar_formats::units::{ByteSize, GIB, MIB};
use ashlar_qemu_tests::{Bus, Image, Vm, ashlar, ashlar_path, shell, succeed};

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let rounds = std::env::var("ROUNDS").map_or(5, |rounds| rounds.parse().expect("ROUNDS is a number"));
    let home = tempfile::tempdir().unwrap();
    let project = |name: &str, more: &str| {
        let dir = home.path().join(name);
        succeed(ashlar(home.path()).arg("new").arg(&dir));
        fs::write(dir.join("ashlar.toml"), format!("name = 'test'\nversion = '1'\n{more}")).unwrap();
        let image = Image { dir };
        image.build("disk");
        image
    };
    let images = [("generic", project("generic", "")), ("vm", project("vm", "kernel.hardware = 'vm'"))];
    builds(&images, rounds);
    boots(&images, rounds, home.path());
    idle();
}

fn builds(images: &[(&str, Image)], rounds: usize) {
    println!("| Build, packages cached | Time | Peak memory | Contents |\n|---|---|---|---|");
    for (name, image) in images {
        let (times, peaks) = (0..rounds).map(|_| build(&image.dir)).unzip();
        let contents =
            std::os::unix::fs::MetadataExt::blocks(&fs::metadata(image.out("test.raw")).unwrap()) * 512;
        println!("| `{name}` | {:.2} s | {:.0} MB | {} |", median(times), median(peaks), ByteSize(contents));
    }
}

/// Seconds and megabytes, for a build that finds no earlier output.
fn build(project: &Path) -> (f64, f64) {
    fs::remove_dir_all(project.join("out")).unwrap();
    let report = project.join("time");
    let mut timed = Command::new("/usr/bin/time");
    succeed(
        timed.args(["-f", "%e %M", "-o"]).arg(&report).arg(ashlar_path()).arg("-C").arg(project).arg("build"),
    );
    let figures: Vec<f64> =
        fs::read_to_string(report).unwrap().split_whitespace().map(|word| word.parse().unwrap()).collect();
    (figures[0], figures[1] * 1024.0 / 1e6)
}

/// The same firmware, loader, stub, kernel and command line, with an initramfs that prints one line.
fn floor(image: &Image, home: &Path) -> Vm {
    let mut vm = Vm::diskless(image);
    let disk = vm.add_copy("system", &image.out("test.raw"), 8 * GIB, Bus::Virtio);
    disk.boot_order = Some(1);
    let script = r#"
        printf '#include <unistd.h>\nint main(void) { write(1, "floor\\n", 6); pause(); }' | cc -static -Os -s -w -xc -o init -
        echo init | cpio --quiet -o -H newc > floor.cpio
        cp "$PROJECT/out/test.efi" floor.efi && sbattach --remove floor.efi
        objcopy --update-section .initrd=floor.cpio floor.efi
        sbsign --key "$PROJECT/keys/db.key" --cert "$PROJECT/keys/db.crt" floor.efi
        mcopy -o -i "$DISK@@1M" floor.efi.signed ::EFI/Linux/ashlar-1.efi"#;
    succeed(shell(home, script).env("PROJECT", &image.dir).env("DISK", &disk.path));
    vm
}

fn seconds_until(vm: &mut Vm, line: &str, then_shut_down: bool) -> f64 {
    (vm.machine.cpus, vm.machine.memory) = (2, ByteSize(GIB));
    let started = Instant::now();
    let mut guest = vm.boot();
    guest.expect_line(line, |said| said.starts_with(line));
    let seconds = started.elapsed().as_secs_f64();
    if then_shut_down {
        guest.power_off();
    }
    seconds
}

fn boots(images: &[(&str, Image)], rounds: usize, home: &Path) {
    const READY: &str = "ashlar: ready version=1 address=10.";
    // The floor takes the `vm` UKI, which has no microcode. Its first boot fills the firmware's variables.
    let mut floor = floor(&images[1].1, home);
    seconds_until(&mut floor, "floor", false);
    let mut rows = vec![("the floor".to_owned(), Vec::new())];
    for (name, _) in images {
        rows.extend(["first boot", "later boot"].map(|which| (format!("`{name}`, {which}"), Vec::new())));
    }
    for _ in 0..rounds {
        let mut times = vec![seconds_until(&mut floor, "floor", false)];
        for (_, image) in images {
            let mut vm = Vm::new(image);
            times.extend([seconds_until(&mut vm, READY, true), seconds_until(&mut vm, READY, false)]);
        }
        rows.iter_mut().zip(times).for_each(|((_, all), time)| all.push(time));
    }
    println!("\n| Power-on to ready | Time | Times the floor |\n|---|---|---|");
    let floor = median(rows[0].1.clone());
    for (name, times) in rows {
        let time = median(times);
        println!("| {name} | {time:.1} s | {:.2} |", time / floor);
    }
}

fn idle() {
    let mut vm = Vm::new(&Image::generic());
    vm.machine.memory = ByteSize(256 * MIB);
    let mut guest = vm.boot_ready();
    let status = guest.status();
    std::thread::sleep(Duration::from_secs(40));
    println!("\n| Idle, `generic`, in 256 MiB | Resident memory |\n|---|---|");
    for (name, pid) in [("init", 1), ("role manager", status.services["role-manager"].pid.unwrap())] {
        let kib: f64 = guest.sh(&format!("awk '/VmRSS/ {{print $2}}' /proc/{pid}/status")).parse().unwrap();
        println!("| {name} | {:.1} MB |", kib * 1024.0 / 1e6);
    }
    println!("\n| Phase of that first boot | From | To |\n|---|---|---|");
    for phase in status.boot.phases {
        println!("| {} | {} ms | {} ms |", phase.name, phase.start_ms, phase.end_ms);
    }
}
