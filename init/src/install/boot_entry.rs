//! Keeps exactly one boot entry of ours in the firmware for each system disk, and leaves every other entry alone.
//!
//! An entry is ours if it starts our boot loader. Nothing is written that the firmware has already.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use ashlar_disk::{ESP_NUMBER, Partition, Table};
use ashlar_formats::disk::DiskInfo;
use ashlar_formats::release::ESP_LOADER;
use uuid::Uuid;

use crate::efi::{self, GLOBAL};

const ACTIVE: u32 = 1;
/// How a device path's node for a partition begins: its type, its subtype and its length.
const PARTITION_NODE: [u8; 4] = [4, 1, 42, 0];

/// The firmware's entries by number, and the order in which it tries them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Menu {
    entries: BTreeMap<u16, Vec<u8>>,
    order: Vec<u16>,
}

fn wide(text: &str) -> Vec<u8> {
    text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

fn loader_path() -> Vec<u8> {
    wide(&format!("/{ESP_LOADER}").replace('/', "\\"))
}

/// An `EFI_LOAD_OPTION`. Its path begins at the partition, so it holds wherever the disk is plugged in.
fn load_option(name: &str, esp: &Partition, sector_size: u32) -> Result<Vec<u8>> {
    const GPT_WITH_GUID: [u8; 2] = [2, 2];
    const END: [u8; 4] = [0x7f, 0xff, 4, 0];
    let (sectors, file) = ([esp.start, esp.size].map(|bytes| bytes / u64::from(sector_size)), loader_path());
    let path = [
        &PARTITION_NODE[..],
        &esp.number.to_le_bytes(),
        sectors.map(u64::to_le_bytes).as_flattened(),
        &esp.guid.to_bytes_le(),
        &GPT_WITH_GUID,
        &[4, 4],
        &u16::try_from(4 + file.len())?.to_le_bytes(),
        &file,
        &END,
    ]
    .concat();
    let description = wide(&format!("Ashlar {name}"));
    Ok([&ACTIVE.to_le_bytes()[..], &u16::try_from(path.len())?.to_le_bytes(), &description, &path].concat())
}

/// Some firmware rewrites entries, with a longer path or in capitals.
fn is_ours(option: &[u8]) -> bool {
    let path = loader_path();
    option.windows(path.len()).any(|window| window.eq_ignore_ascii_case(&path))
}

fn partition_guid(option: &[u8]) -> Option<Uuid> {
    let node = option.windows(42).find(|node| node.starts_with(&PARTITION_NODE))?;
    Uuid::from_slice_le(&node[24..40]).ok()
}

fn variable(number: u16) -> String {
    format!("Boot{number:04X}")
}

impl Menu {
    pub fn read() -> Result<Self> {
        let mut menu = Self::default();
        for name in efi::names(GLOBAL)? {
            let number = name.strip_prefix("Boot").and_then(|digits| u16::from_str_radix(digits, 16).ok());
            if let Some(number) = number.filter(|&number| variable(number) == name) {
                menu.entries.insert(number, efi::read(GLOBAL, &name)?.unwrap_or_default());
            }
        }
        let order = efi::read(GLOBAL, "BootOrder")?.unwrap_or_default();
        menu.order = order.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)).collect();
        Ok(menu)
    }

    fn ours(&self) -> impl Iterator<Item = (u16, &[u8])> {
        self.entries
            .iter()
            .filter(|(_, option)| is_ours(option))
            .map(|(&number, option)| (number, &option[..]))
    }

    /// The ESP that our entry points to.
    pub fn our_esp(&self) -> Option<Uuid> {
        self.ours().find_map(|(_, option)| partition_guid(option))
    }

    /// The menu with `option` as our only entry besides those for the ESPs in `others`, and that entry's number. An
    /// entry for a new disk goes first. One that was right already keeps the place that the operator gave it.
    fn with(&self, option: Vec<u8>, others: &[Uuid]) -> Result<(Self, u16)> {
        let ours =
            || self.ours().filter(|(_, it)| partition_guid(it).is_none_or(|esp| !others.contains(&esp)));
        let is_right = |found: &[u8]| {
            partition_guid(found) == partition_guid(&option) && found.first() == option.first()
        };
        let right = ours().find(|(_, found)| is_right(found));
        let free = || {
            (0..=u16::MAX).find(|number| !self.entries.contains_key(number) && !self.order.contains(number))
        };
        let number =
            right.or(ours().next()).map(|(number, _)| number).or_else(free).context("no number is free")?;

        let mut menu = self.clone();
        for (stale, _) in ours().filter(|&(other, _)| right.is_none() || other != number) {
            menu.entries.remove(&stale);
            menu.order.retain(|&listed| listed != stale);
        }
        menu.entries.entry(number).or_insert(option);
        if !menu.order.contains(&number) {
            menu.order.insert(0, number);
        }
        Ok((menu, number))
    }

    /// Makes the entry for `esp`.
    fn enter(&self, name: &str, esp: &Partition, sector_size: u32, others: &[Uuid]) -> Result<()> {
        let (wanted, number) = self.with(load_option(name, esp, sector_size)?, others)?;
        if self.entries.get(&number) != wanted.entries.get(&number) {
            efi::write(GLOBAL, &variable(number), &wanted.entries[&number])?;
        }
        if wanted.order != self.order {
            efi::write(
                GLOBAL,
                "BootOrder",
                &wanted.order.iter().flat_map(|n| n.to_le_bytes()).collect::<Vec<_>>(),
            )?;
        }
        for &stale in self.entries.keys().filter(|number| !wanted.entries.contains_key(number)) {
            efi::delete(GLOBAL, &variable(stale))?;
        }
        Ok(())
    }
}

/// Makes an entry for each of `disks`, and gives the GUID of the first one's ESP. Blocks.
pub fn enter_in_firmware(name: &str, disks: &[&DiskInfo]) -> Result<Uuid> {
    let esp = |disk: &&DiskInfo| {
        let table = Table::read(&mut File::open(disk.device())?, disk.sector_size)?;
        table.partition(ESP_NUMBER).cloned().context("it has no ESP")
    };
    let esps = disks.iter().map(esp).collect::<Result<Vec<_>>>()?;
    // A boot that skipped the firmware has no entries to make.
    for (disk, esp) in disks.iter().zip(&esps).rev().filter(|_| Path::new("/sys/firmware/efi").exists()) {
        let others: Vec<_> = esps.iter().map(|other| other.guid).filter(|guid| *guid != esp.guid).collect();
        Menu::read()?.enter(name, esp, disk.sector_size, &others)?;
    }
    Ok(esps.first().context("there is no disk")?.guid)
}

/// Has the firmware boot our entry for that ESP next, whatever the order says. Blocks.
pub fn boot_next_from(esp: Uuid) -> Result<()> {
    let menu = Menu::read()?;
    let entry = menu.ours().find(|(_, option)| partition_guid(option) == Some(esp));
    efi::write(GLOBAL, "BootNext", &entry.context("the firmware has no entry for the disk")?.0.to_le_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn option(guid: u128) -> Vec<u8> {
        load_option("demo", &Table::image(512, 1, [Uuid::from_u128(guid); 3]).partitions[0], 512).unwrap()
    }

    #[test]
    fn an_entry_that_is_right_keeps_its_place() {
        let entries = BTreeMap::from([(0, b"network".to_vec()), (7, option(1).to_ascii_uppercase())]);
        let menu = Menu { entries, order: vec![0, 7] };
        let mut same_disk = option(1);
        same_disk[6..8].copy_from_slice(b"B\0");
        assert_eq!(menu.with(same_disk, &[]).unwrap(), (menu.clone(), 7));
        assert_eq!(menu.with(option(2), &[]).unwrap().0.order, [7, 0]);
    }

    #[test]
    fn a_mirrors_new_disk_takes_the_dead_ones_entry() {
        let menu = Menu { entries: BTreeMap::from([(1, option(1)), (2, option(2))]), order: vec![1, 2] };
        let (menu, _) = menu.with(option(3), &[Uuid::from_u128(1)]).unwrap();
        assert_eq!(menu.entries, BTreeMap::from([(1, option(1)), (2, option(3))]));
        assert_eq!(menu.with(option(1), &[Uuid::from_u128(3)]).unwrap().0, menu);
    }

    proptest! {
        #[test]
        fn any_number_of_installs_leave_one_entry_and_keep_the_others(
            others in prop::collection::btree_map(0..8u16, any::<Vec<u8>>(), 0..5),
            stale in prop::collection::btree_set(8..12u16, 0..3),
            dangling in 0..8u16,
            disks in prop::collection::vec(1..4u128, 1..4),
        ) {
            let others_order: Vec<_> = others.keys().rev().copied().chain([dangling]).collect();
            let mut menu = Menu { entries: others.clone(), order: others_order.clone() };
            menu.entries.extend(stale.iter().map(|&number| (number, option(9))));
            menu.order.extend(&stale);
            for disk in disks {
                let number;
                (menu, number) = menu.with(option(disk), &[]).unwrap();
                prop_assert_eq!(menu.our_esp(), Some(Uuid::from_u128(disk)));
                prop_assert_eq!(&menu.order, &[&[number], &others_order[..]].concat());
                let mut rest = menu.entries.clone();
                rest.remove(&number);
                prop_assert_eq!(&rest, &others);
            }
        }
    }
}
