//! A VM's firmware variables as a factory, a person or an earlier system leaves them, written by `virt-fw-vars`.

use std::fs;
use std::process::Command;

use ashlar_qemu_tests::{Image, Vm, succeed};
use ashlar_vm::variables::FILE;
use serde_json::json;

pub const LOADER: &str = "4a67b082-0a4c-41cf-b6c7-440b29bb8c4f";
const GLOBAL: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";
const OWNER: &str = "605dab50-e046-4300-abb6-3dd810dd8b23";

fn edit(vm: &Vm, arguments: &[&str]) {
    succeed(Command::new("virt-fw-vars").args(["--inplace", FILE]).args(arguments).current_dir(&vm.folder));
}

/// Secure Boot on, with Microsoft's keys and none of ours.
pub fn from_factory(vm: &Vm) {
    fs::copy("/usr/share/OVMF/OVMF_VARS_4M.ms.fd", vm.path(FILE)).unwrap();
}

/// `list` is "mok" or "db", and `certificate` a file in the image's `keys/`.
pub fn enrol(vm: &Vm, list: &str, image: &Image, certificate: &str) {
    edit(vm, &[&format!("--add-{list}"), OWNER, image.dir.join("keys").join(certificate).to_str().unwrap()]);
}

pub fn wide(text: &str) -> Vec<u8> {
    text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

pub fn set(vm: &Vm, vendor: &str, variables: &[(&str, Vec<u8>)]) {
    let describe = |(name, value): &(&str, Vec<u8>)| {
        let digits: Vec<_> = value.iter().map(|byte| format!("{byte:02x}")).collect();
        json!({ "name": name, "guid": vendor, "attr": 7, "data": digits.concat() })
    };
    let variables: Vec<_> = variables.iter().map(describe).collect();
    fs::write(vm.path("set.json"), json!({ "version": 2, "variables": variables }).to_string()).unwrap();
    edit(vm, &["--set-json", "set.json"]);
}

/// One node of a device path.
fn node(kind: u8, subtype: u8, data: &[u8]) -> Vec<u8> {
    [&[kind, subtype][..], &u16::try_from(4 + data.len()).unwrap().to_le_bytes(), data].concat()
}

/// A file on any disk.
fn file(path: &str) -> Vec<u8> {
    node(4, 4, &wide(path))
}

/// An active entry that is called "Vendor".
fn load_option(device_path: &[u8], optional_data: &[u8]) -> Vec<u8> {
    let path = [device_path, &node(0x7f, 0xff, &[])].concat();
    let length = u16::try_from(path.len()).unwrap().to_le_bytes();
    [&[1, 0, 0, 0][..], &length, &wide("Vendor"), &path, optional_data].concat()
}

fn set_boot_next(vm: &Vm, option: Vec<u8>) {
    set(vm, GLOBAL, &[("Boot0042", option), ("BootNext", vec![0x42, 0])]);
}

/// Has the next boot start `path`, on any disk, by an entry "Vendor" with these bytes as its optional data.
pub fn boot_next(vm: &Vm, path: &str, optional_data: &[u8]) {
    set_boot_next(vm, load_option(&file(path), optional_data));
}

/// The same, by PXE over IPv4 from the card in a slot of the root bus.
pub fn boot_next_by_pxe(vm: &Vm, slot: u8, mac: [u8; 6], optional_data: &[u8]) {
    const PCI_ROOT: [u8; 8] = [0xd0, 0x41, 0x03, 0x0a, 0, 0, 0, 0];
    const ETHERNET: u8 = 1;
    let card = [&mac[..], &[0; 26], &[ETHERNET]].concat();
    let path = [node(2, 1, &PCI_ROOT), node(1, 1, &[0, slot]), node(3, 11, &card), node(3, 12, &[0; 23])];
    set_boot_next(vm, load_option(&path.concat(), optional_data));
}

/// Has every boot load the driver at `path`, on any disk, before the boot loader.
pub fn load_driver(vm: &Vm, path: &str) {
    set(vm, GLOBAL, &[("Driver0042", load_option(&file(path), &[])), ("DriverOrder", vec![0x42, 0])]);
}

/// Adds another system's variables, until about `spare` bytes of the store are free.
pub fn fill(vm: &Vm, spare: usize) {
    /// From the start of the file, in OVMF's 4 MiB build.
    const STORE_END: usize = 0x4_0000;
    const EACH: usize = 1024;
    /// A variable's header, and a name of nine letters.
    const OVERHEAD: usize = 60 + 20;
    // Any edit drops the variables that were deleted.
    set(vm, OWNER, &[("Leftovers", vec![1])]);
    let store = fs::read(vm.path(FILE)).unwrap();
    let free = store[..STORE_END].iter().rev().take_while(|byte| **byte == 0xff).count();
    let names: Vec<_> = (0..(free - spare) / EACH).map(|n| format!("Dump{n:05}")).collect();
    let variables: Vec<_> = names.iter().map(|name| (name.as_str(), vec![1; EACH - OVERHEAD])).collect();
    set(vm, OWNER, &variables);
}
