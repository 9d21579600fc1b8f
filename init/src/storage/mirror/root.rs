//! Keeps the running root readable from both system disks. Every call blocks.
//!
//! ```text
//! dm-verity ─ md_root, a RAID 1 without superblocks ─┬─ linear ─ one disk's slot
//!                                                    └─ linear ─ the other's
//! ```
//!
//! A boot begins on one slot, so no initramfs needs the RAID driver, and dm-verity is moved over while it is in use. The
//! linear devices let md have a slot that dm-verity has open.

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::Result;
use ashlar_disk::partition_device;

use super::array::Array;
use super::boot_files;
use super::half::Half;
use crate::boot;
use crate::device_mapper::{self, Target};
use crate::node::Node;
use crate::task::lock;

const FRONTS: [&str; 2] = ["root-0", "root-1"];

/// The disks that the root is known to be read from, and the array over them if there is one.
static SOURCES: Mutex<(Vec<Half>, Option<Array>)> = Mutex::new((Vec::new(), None));

/// Has the root read from `halves`, and from no other disk.
pub fn read_from(node: &Node, mut halves: Vec<Half>) -> Result<()> {
    let (root, mut sources) = (node.args.root, lock(&SOURCES));
    let (known, array) = &mut *sources;
    if known.len() == halves.len() && known.iter().zip(&halves).all(|(old, new)| old.is(new)) {
        return Ok(());
    }
    halves.retain(|half| boot_files::has_running_root(node, half));
    let slot = |half: &Half| partition_device(&half.disk.name, boot_files::slots(node)[0]);
    let slots: Vec<_> = halves.iter().map(slot).collect();
    let Some(first) = slots.first() else { return Ok(()) };
    known.clear();
    boot::move_root(first, root)?;
    array.as_ref().map_or(Ok(()), Array::stop)?;
    *array = None;
    // There are none the first time.
    FRONTS.iter().for_each(|name| drop(device_mapper::remove(name)));
    if slots.len() == FRONTS.len() {
        let front = |(name, slot): (&&str, &PathBuf)| {
            let parameters = format!("{} 0", slot.display());
            let target =
                Target { kind: "linear", size: root.size(), parameters: &parameters, read_only: false };
            device_mapper::create(name, &target)
        };
        let fronts = FRONTS.iter().zip(&slots).map(front).collect::<Result<Vec<_>>>()?;
        boot::move_root(&array.insert(Array::of_copies("md_root", &fronts, root.size())?).device(), root)?;
    }
    *known = halves;
    Ok(())
}
