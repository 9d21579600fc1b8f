//! Shows, before the first write to a disk, that the installed system will boot on this machine.
//!
//! Every check runs and every finding is reported, so one attempt names all that must be put right.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use ashlar_disk::{ESP_SIZE, LEAST_STATE_SIZE};
use ashlar_formats::disk::DiskInfo;
use ashlar_formats::modules::{BOOT_FILE, MODULES_DIR};
use ashlar_formats::netboot::Stage;
use ashlar_formats::release::Release;
use ashlar_formats::units::{ByteSize, MIB};
use uuid::{Uuid, uuid};

use super::{FIRMWARE_LIMIT, report, slot_size};
use crate::efi::{self, SecureBoot};
use crate::node::Node;
use crate::{storage, task};

const TRIAL_VENDOR: Uuid = uuid!("6d1c8f0e-52b7-4a3d-8c94-e7a0b3f15d28");
const TRIAL_VARIABLE: &str = "AshlarTrial";
/// Enough for a boot entry, the boot order and storage's flags.
const TRIAL_SIZE: usize = 1024;
/// For the FAT itself, node configs and records.
const ESP_OVERHEAD: u64 = 8 * MIB;

/// iPXE can start the kernel from a BIOS, which would never boot the disk.
pub fn require_uefi() -> Result<()> {
    ensure!(
        Path::new("/sys/firmware/efi").exists(),
        "nothing is installed, as this machine was started without UEFI; turn legacy boot (CSM) off in its setup"
    );
    Ok(())
}

pub async fn check(node: &Arc<Node>, release: &Release, disk: &DiskInfo) -> Result<()> {
    let (kernel, target) = (node.status.borrow().boot.kernel.clone(), disk.clone());
    let esp_files = release.all_files().iter().map(|(_, blob)| blob.size).fold(0, u64::saturating_add);
    let findings = [
        ("firmware", task::blocking("trying the firmware's variables", FIRMWARE_LIMIT, firmware).await),
        (
            "driver",
            task::blocking("looking up drivers", FIRMWARE_LIMIT, move || driver(&kernel, &target)).await,
        ),
        ("TPM", storage::try_sealing(node).await),
        ("room", room(disk, slot_size(node), esp_files, release.uki.size)),
    ];
    let mut faults = Vec::new();
    for (subject, finding) in findings {
        match finding {
            Ok(found) => report(node, Stage::Verified, &format!("{subject}: {found}")).await,
            Err(fault) => {
                report(node, Stage::Failed, &format!("{subject}: {fault:#}")).await;
                faults.push(format!("{fault:#}"));
            }
        }
    }
    ensure!(
        faults.is_empty(),
        "{} is untouched, as the installed system would not start: {}",
        disk.name,
        faults.join("; and ")
    );
    Ok(())
}

fn firmware() -> Result<String> {
    // A refused installation is tried again and again, which must not wear the flash out. A write that fails can wear
    // it too: when the store is full, Linux first has the firmware collect its garbage.
    static TRIAL: LazyLock<Result<()>> = LazyLock::new(store_trial_variable);
    let width = fs::read_to_string("/sys/firmware/efi/fw_platform_size").unwrap_or_default();
    ensure!(
        width.trim() != "32",
        "the firmware is 32-bit UEFI, and only 64-bit UEFI can start the boot loader"
    );
    if let Err(error) = &*TRIAL {
        bail!(
            "the firmware cannot store a boot entry ({error:#}); delete old entries or unlock its variables in \
             its setup, or write the disk image to the disk"
        );
    }
    Ok(format!("UEFI, Secure Boot {}, and it can store a boot entry", SecureBoot::read()))
}

fn store_trial_variable() -> Result<()> {
    efi::write(TRIAL_VENDOR, TRIAL_VARIABLE, &[1; TRIAL_SIZE])?;
    let kept = efi::read(TRIAL_VENDOR, TRIAL_VARIABLE)?;
    efi::delete(TRIAL_VENDOR, TRIAL_VARIABLE)?;
    ensure!(kept.is_some_and(|kept| kept == [1; TRIAL_SIZE]), "it gave back another value");
    Ok(())
}

fn driver(kernel: &str, disk: &DiskInfo) -> Result<String> {
    let list = Path::new(MODULES_DIR).join(kernel).join(BOOT_FILE);
    let in_initramfs =
        fs::read_to_string(&list).with_context(|| format!("cannot read {}", list.display()))?;
    let ways: Vec<_> =
        disk.paths().flat_map(|path| ashlar_disk::modules_of(Path::new("/sys"), path)).collect();
    reach(&disk.name, &ways, &in_initramfs.lines().collect())
}

/// The installer has the root's drivers, and the installed system must find its root with fewer. One way is enough.
fn reach(disk: &str, ways: &[BTreeSet<String>], in_initramfs: &BTreeSet<&str>) -> Result<String> {
    let lacking = |way: &BTreeSet<String>| -> Vec<String> {
        way.iter().filter(|module| !in_initramfs.contains(module.as_str())).cloned().collect()
    };
    let best =
        ways.iter().min_by_key(|way| lacking(way).len()).with_context(|| format!("{disk} has gone"))?;
    let missing = lacking(best);
    ensure!(
        missing.is_empty(),
        "the installed initramfs cannot reach {disk}; add {missing:?} to boot_modules under [kernel] in the \
         manifest, and build again"
    );
    Ok(match best.iter().map(String::as_str).collect::<Vec<_>>().join(", ") {
        names if names.is_empty() => format!("the kernel reaches {disk} without modules"),
        names => format!("the installed initramfs reaches {disk} with {names}"),
    })
}

/// An update puts a second UKI on the ESP.
fn room(disk: &DiskInfo, slot: u64, esp_files: u64, uki: u64) -> Result<String> {
    let (least, on_esp) = (ashlar_disk::least_disk_size(slot), esp_files.saturating_add(uki));
    ensure!(disk.size >= least, "{} is smaller than the {} needed", disk.name, ByteSize(least));
    ensure!(
        on_esp <= ESP_SIZE - ESP_OVERHEAD,
        "the boot files of two versions take {}, and the ESP has {}; name fewer boot_modules",
        ByteSize(on_esp),
        ByteSize(ESP_SIZE)
    );
    let state = ByteSize(disk.size - least + LEAST_STATE_SIZE);
    Ok(format!("{} holds two root slots of {}, and {state} for /var", disk.name, ByteSize(slot)))
}

#[cfg(test)]
mod tests {
    use ashlar_formats::units::GIB;

    use super::*;

    #[test]
    fn one_way_to_the_disk_must_be_whole() {
        let way = |modules: [&str; 2]| modules.map(String::from).into();
        let (fibre, sas, have) =
            (way(["lpfc", "sd_mod"]), way(["mpt3sas", "sd_mod"]), ["mpt3sas", "sd_mod"].into());
        let ways = [fibre, sas];
        assert!(reach("sda", &ways, &have).unwrap().ends_with("with mpt3sas, sd_mod"));
        assert!(
            reach("sda", &ways[..1], &have).unwrap_err().to_string().contains("[\"lpfc\"] to boot_modules")
        );
        assert!(reach("vda", &[BTreeSet::new()], &BTreeSet::new()).is_ok());
        assert!(reach("sda", &[], &have).is_err());
    }

    #[test]
    fn there_must_be_room_for_an_update() {
        let disk = |size| DiskInfo { size, ..DiskInfo::default() };
        assert!(room(&disk(8 * GIB), 2 * GIB, 40 * MIB, 39 * MIB).unwrap().ends_with("3.5 GiB for /var"));
        assert!(room(&disk(8 * GIB), 2 * GIB, 300 * MIB, 299 * MIB).is_err());
        assert!(room(&disk(4 * GIB), 2 * GIB, 40 * MIB, 39 * MIB).is_err());
    }
}
