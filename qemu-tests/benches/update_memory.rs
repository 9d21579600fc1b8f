//! Measures the peak memory of init and of the role manager during updates of growing size.

#[allow(dead_code)]
#[path = "../tests/update/tools.rs"]
mod tools;

use ashlar_formats::units::ByteSize;
use ashlar_qemu_tests::{Image, Vm};

use self::tools::{ballast, json, update, version};

fn main() {
    let files = [80, 400].map(|mebibytes| version(&format!("2.{mebibytes}"), &ballast(mebibytes)));
    let vm = Vm::new(&Image::standard());
    let mut guest = vm.boot_ready();
    let role_manager = guest.status().services["role-manager"].pid.unwrap();
    println!("| Root | Sent | Init's peak so far | The role manager's |\n|---|---|---|---|");
    for file in files {
        let done = json(&mut update(&guest, &file, "--stage"));
        let [root, sent] =
            [&done["root_size"], &done["sent"]["all"]].map(|size| ByteSize(size.as_u64().unwrap()));
        let [init, manager] = [1, role_manager].map(|pid| {
            guest.sh(&format!("awk '/VmHWM/ {{print $2}}' /proc/{pid}/status")).parse::<f64>().unwrap()
                * 1024.0
                / 1e6
        });
        println!("| {root} | {sent} | {init:.1} MB | {manager:.1} MB |");
    }
}
