//! Gives firmware that is in setup mode the image's keys, on a network boot.
//!
//! On a disk or a stick the boot loader does this, under the same setting. A network boot has no loader.

use anyhow::Result;
use ashlar_formats::install::{KEY_VARIABLE_ATTRIBUTES, KEY_VARIABLES};
use ashlar_formats::release::{ESP_KEYS, Enrolment};

use super::FIRMWARE_LIMIT;
use super::kit::Kit;
use crate::node::Node;
use crate::{duty, efi};

fn is_virtual_machine() -> bool {
    std::fs::read_to_string("/proc/cpuinfo")
        .is_ok_and(|text| text.split_whitespace().any(|flag| flag == "hypervisor"))
}

/// Whether keys were enrolled. Secure Boot is then on from the next boot.
pub async fn if_wanted(node: &Node) -> Result<bool> {
    // Firmware that stays in setup mode with a PK must not make us restart for ever.
    let is_open = || {
        Ok(efi::read(efi::GLOBAL, "SetupMode")? == Some(vec![1]) && efi::read(efi::GLOBAL, "PK")?.is_none())
    };
    if !duty::blocking("asking the firmware for its mode", FIRMWARE_LIMIT, is_open).await? {
        return Ok(false);
    }
    let kit = Kit::open(node).await?;
    match kit.release.enrolment {
        Enrolment::Always => {}
        Enrolment::Vm if is_virtual_machine() => {}
        Enrolment::Vm | Enrolment::Never => return Ok(false),
    }
    let mut variables = Vec::new();
    for (name, vendor) in KEY_VARIABLES {
        variables.push((name, vendor, kit.file(&format!("{ESP_KEYS}/{name}.auth")).await?));
    }
    let write = move || {
        variables.iter().try_for_each(|(name, vendor, auth)| {
            efi::write_with(*vendor, name, KEY_VARIABLE_ATTRIBUTES, auth)
        })
    };
    duty::blocking("enrolling the Secure Boot keys", FIRMWARE_LIMIT, write).await.map(|()| true)
}
