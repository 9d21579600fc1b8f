//! Copies the root slots and the ESP from one half of the system's mirror to the other. Every call blocks.
//!
//! ```text
//! roots → records and configs → new UKIs → old UKIs go → boot loaders → shim
//! ```
//!
//! Each step is one that survives a power cut, and in this order the disk boots after any of them. The two ESPs are
//! separate file systems, because firmware writes to the one that it boots.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use ashlar_disk::fat::editor::{Contents, Device, Editor};
use ashlar_disk::{ESP_SIZE, SLOT_A_NUMBER, SLOT_B_NUMBER, fat, partition_device};
use ashlar_formats::cmdline::BootArgs;
use ashlar_formats::release::{Blob, ESP_FALLBACK_LOADER, ESP_LOADER, check_root};
use ashlar_formats::status::Slot;
use ashlar_formats::update::{hash_range, read_range, steps};
use ashlar_formats::verity::{BLOCK_SIZE, Root};
use rustix::fs::{Advice, fadvise};
use uuid::Uuid;

use super::half::Half;
use crate::files;
use crate::node::{Node, Origin};
use crate::update::{Entry, Esp};

const UKIS: &str = "EFI/Linux";
/// What firmware or another system has put elsewhere on an ESP is neither copied nor removed.
const OURS: [&str; 6] = ["ashlar/", "loader/", "efi/linux/", "efi/ashlar/", "efi/boot/", "mok.cer"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// The other disk was up to date before the last change, so a UKI's name tells what it holds.
    Changes,
    Everything,
}

/// In an error's context: the fault is with the disk that is copied from.
#[derive(Debug, thiserror::Error)]
#[error("cannot read the boot files of the disk that is in use")]
pub struct Source;

/// The slot that runs, and the idle one.
pub fn slots(node: &Node) -> [u32; 2] {
    match node.origin {
        Origin::Disk { slot: Slot::B, .. } => [SLOT_B_NUMBER, SLOT_A_NUMBER],
        _ => [SLOT_A_NUMBER, SLOT_B_NUMBER],
    }
}

fn open_slot(half: &Half, number: u32) -> io::Result<File> {
    File::options().read(true).write(true).open(partition_device(&half.disk.name, number))
}

fn has_top_block(slot: &File, root: &Root) -> bool {
    let place = root.top_block_offset();
    read_range(slot, place..place + BLOCK_SIZE).is_ok_and(|block| root.has_top_block(&block))
}

pub fn has_running_root(node: &Node, half: &Half) -> bool {
    open_slot(half, slots(node)[0]).is_ok_and(|slot| has_top_block(&slot, &node.args.root))
}

/// From the disk, and without pushing the node's data out of the cache.
fn is_whole(slot: &File, root: &Root) -> bool {
    let forget = || fadvise(slot, 0, None, Advice::DontNeed);
    let is_whole = forget().is_ok() && check_root(slot, 0, root, &mut |_| ()).is_ok();
    forget().is_ok() && is_whole
}

/// A root is found by its top block, so that goes last. `from` is known to be whole.
fn copy_root(from: &File, to: &File, root: &Root) -> Result<()> {
    let top = root.top_block_offset();
    for range in [0..top, top + BLOCK_SIZE..root.size(), top..top + BLOCK_SIZE] {
        for step in steps(range) {
            to.write_all_at(&read_range(from, step.clone()).context(Source)?, step.start)?;
        }
        to.sync_data()?;
    }
    fadvise(from, 0, None, Advice::DontNeed).context(Source)?;
    is_whole(to, root).then_some(()).context("it does not give back the root that was written")
}

/// The root that a UKI boots, from its `.cmdline` section.
fn root_of(uki: &impl FileExt) -> Option<Root> {
    let number = |at: u64, size| {
        let bytes = read_range(uki, at..at + size).ok()?;
        Some(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    };
    let header = number(0x3c, 4)?;
    let table = header + 24 + number(header + 20, 2)?;
    let mut sections = (0..number(header + 6, 2)?).map(|index| table + 40 * index);
    let section = sections.find(|at| number(*at, 8) == Some(u64::from_le_bytes(*b".cmdline")))?;
    let (size, start) = (number(section + 8, 4)?.min(4096), number(section + 20, 4)?);
    let cmdline = read_range(uki, start..start + size).ok()?;
    Some(BootArgs::parse(&String::from_utf8_lossy(&cmdline).replace('\0', " ")).ok()?.root)
}

fn entries<D: Device>(esp: &Editor<D>) -> io::Result<Vec<Entry>> {
    Ok(esp.names(UKIS)?.iter().filter_map(|name| Entry::parse(name)).collect())
}

fn blob<D: Device>(esp: &Editor<D>, path: &str) -> io::Result<Option<Blob>> {
    esp.file(path)?.map(|file| hash_range(&file, 0..file.size)).transpose()
}

/// The number of each UKI, and its root.
fn roots(esp: &Path) -> io::Result<Vec<(u64, Root)>> {
    let device = File::open(esp)?;
    let esp = Editor::open(&device)?;
    let root = |entry: Entry| Some((entry.number, root_of(&esp.file(&entry.path).ok()??)?));
    Ok(entries(&esp)?.into_iter().filter_map(root).collect())
}

fn copy_roots(node: &Node, from: &Half, to: &Half, depth: Depth) -> Result<()> {
    let (wanted, held) = (roots(&from.esp()).context(Source)?, roots(&to.esp()).unwrap_or_default());
    let running = node.args.root;
    for (number, is_running) in slots(node).into_iter().zip([true, false]) {
        let (source, target) = (open_slot(from, number).context(Source)?, open_slot(to, number)?);
        let known = || wanted.iter().chain(&held).map(|(_, root)| *root).chain([running]);
        let root = match is_running {
            true => Some(running),
            false => known().take(wanted.len()).find(|root| has_top_block(&source, root)),
        };
        // The top block of a root that is not, or will not be, in this slot would pass for it.
        for other in known().filter(|other| Some(*other) != root && has_top_block(&target, other)) {
            target.write_all_at(&[0; 4096], other.top_block_offset())?;
            target.sync_data()?;
        }
        let Some(root) = root else { continue };
        let is_new = wanted.iter().any(|uki| uki.1 == root && !held.contains(uki));
        let is_trusted = depth == Depth::Changes && !is_new;
        if has_top_block(&target, &root) && (is_trusted || is_whole(&target, &root)) {
            continue;
        }
        if is_whole(&source, &root) {
            copy_root(&source, &target, &root)?;
        } else if is_running || depth == Depth::Changes && is_new {
            return Err(anyhow::anyhow!("the root on {} is damaged", from.disk).context(Source));
        } else {
            log::warn!("the other version's root on {} is damaged, and is not copied", from.disk);
        }
    }
    Ok(())
}

struct Reader<'a, D>(&'a Contents<'a, D>, u64);

impl<D: Device> Read for Reader<'_, D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

/// Says whether the file differed.
fn copy_file<D: Device>(from: &Editor<File>, to: &mut Editor<D>, path: &str) -> Result<bool> {
    let file = from.file(path).context(Source)?.context(Source)?;
    let wanted = hash_range(&file, 0..file.size).context(Source)?;
    if blob(to, path).is_ok_and(|held| held == Some(wanted)) {
        return Ok(false);
    }
    let check = |written: &Contents<D>| match hash_range(written, 0..written.size)? == wanted {
        true => Ok(()),
        false => Err(io::Error::other("it does not read back as it was written")),
    };
    to.put(path, (Reader(&file, 0), file.size), check).with_context(|| format!("cannot write {path}"))?;
    Ok(true)
}

/// Says whether anything differed.
fn copy_ukis<D: Device>(from: &Editor<File>, to: &mut Editor<D>, depth: Depth) -> Result<bool> {
    let (wanted, mut differed) = (entries(from).context(Source)?, false);
    for entry in &wanted {
        let held = entries(to)?;
        let renamed = held.iter().find(|old| old.number == entry.number && !wanted.contains(old));
        let is_there = held.contains(entry);
        match renamed {
            _ if is_there && depth == Depth::Changes => {}
            // The loader has counted a try, or the version has been kept.
            Some(old)
                if !is_there
                    && blob(to, &old.path).ok() == Some(blob(from, &entry.path).context(Source)?) =>
            {
                to.rename(&old.path, entry.name())?;
                differed = true;
            }
            _ => differed |= copy_file(from, to, &entry.path)?,
        }
    }
    for old in entries(to)?.into_iter().filter(|old| !wanted.contains(old)) {
        to.remove(&old.path)?;
        differed = true;
    }
    Ok(differed)
}

fn our_files(esp: &File) -> io::Result<Vec<String>> {
    let is_ours = |path: &String| {
        let path = path.to_ascii_lowercase();
        OURS.iter().any(|start| path.starts_with(start)) && path != "loader/random-seed"
    };
    Ok(fat::list(esp, 0..ESP_SIZE)?.into_iter().map(|(path, _)| path).filter(is_ours).collect())
}

/// Makes a new file system unless the ESP has a sound one with the folders of `paths`.
fn prepare(esp: &Esp, paths: &[String], sector_size: u32) -> Result<()> {
    let folders: BTreeSet<_> = paths.iter().filter_map(|path| Some(path.rsplit_once('/')?.0)).collect();
    let check = || {
        let mut editor = Editor::open(esp)?;
        folders.iter().try_for_each(|folder| editor.names(folder).map(drop))?;
        our_files(&esp.0).and_then(|_| editor.sweep())
    };
    if check().is_err() {
        let options = fat::Options { sector_size, volume_id: Uuid::new_v4().as_fields().0, epoch: 0 };
        let folders: Vec<_> = folders.iter().map(|folder| (format!("{folder}/"), [])).collect();
        fat::write(&esp.0, 0..ESP_SIZE, options, &folders).context("cannot format the ESP")?;
        esp.sync()?;
    }
    Ok(())
}

/// Says whether the UKIs differed.
fn copy_files<D: Device>(
    (from, wanted): (&Editor<File>, &[String]),
    (to, held): (&mut Editor<D>, &[String]),
    depth: Depth,
) -> Result<bool> {
    let is_uki = |path: &str| path.rsplit_once('/').is_some_and(|(_, name)| Entry::parse(name).is_some());
    let (mut programs, records): (Vec<_>, Vec<_>) = wanted
        .iter()
        .filter(|path| !is_uki(path))
        .partition(|path| path.to_ascii_lowercase().starts_with("efi/"));
    // What firmware starts goes last: a new shim may revoke the old loader, and either needs what it starts.
    programs
        .sort_by_key(|path| [ESP_LOADER, ESP_FALLBACK_LOADER].iter().any(|it| it.eq_ignore_ascii_case(path)));
    records.into_iter().try_for_each(|path| copy_file(from, to, path).map(drop))?;
    let differed = copy_ukis(from, to, depth)?;
    programs.into_iter().try_for_each(|path| copy_file(from, to, path).map(drop))?;
    let is_old = |path: &&String| !is_uki(path) && !wanted.iter().any(|it| it.eq_ignore_ascii_case(path));
    held.iter().filter(is_old).try_for_each(|path| to.remove(path))?;
    Ok(differed)
}

/// Says whether the UKIs differed.
pub fn copy_esp(from: &Half, to: &Half, depth: Depth) -> Result<bool> {
    let device = File::open(from.esp()).context(Source)?;
    let (source, wanted) = (Editor::open(&device).context(Source)?, our_files(&device).context(Source)?);
    let esp = Esp(files::open_alone(&to.esp()).context("cannot open its ESP")?);
    if depth == Depth::Everything {
        prepare(&esp, &wanted, to.disk.sector_size)?;
    }
    copy_files((&source, &wanted), (&mut Editor::open(&esp)?, &our_files(&esp.0)?), depth)
}

pub fn copy(node: &Node, from: &Half, to: &Half, depth: Depth) -> Result<()> {
    copy_roots(node, from, to, depth)?;
    copy_esp(from, to, depth).map(drop)
}

/// For a boot from `booted`'s UKI of this number: whether the loader would have started the same one from `leader`.
/// If so, and the loader has counted a try, it is counted there too.
pub fn boots_the_same(booted: &Half, number: u64, leader: &Half) -> Result<bool> {
    let (ours, theirs) = (File::open(booted.esp())?, Esp(files::open_alone(&leader.esp())?));
    let (ours, mut theirs) = (Editor::open(&ours)?, Editor::open(&theirs)?);
    let own = entries(&ours)?.into_iter().filter(|it| it.number == number).min_by_key(|it| it.tries_left);
    let next = entries(&theirs)?.into_iter().max_by_key(|it| (it.tries_left != Some(0), it.number));
    let Some((own, next)) = own.zip(next).filter(|(own, next)| own.number == next.number) else {
        return Ok(false);
    };
    if blob(&ours, &own.path)? != blob(&theirs, &next.path)? {
        return Ok(false);
    }
    if let Some(left) = next.tries_left.and_then(|left| left.checked_sub(1)) {
        theirs.rename(&next.path, &format!("ashlar-{number}+{left}.efi"))?;
    }
    Ok(true)
}

/// Reads both disks' roots and UKIs, and says what was wrong. A damaged root is written again from the other disk.
pub fn scrub(node: &Node, halves: [&Half; 2]) -> Result<Vec<String>> {
    let (mut findings, roots) = (Vec::new(), roots(&halves[0].esp())?);
    for number in slots(node) {
        let copies = [open_slot(halves[0], number)?, open_slot(halves[1], number)?];
        let is_here = |root: &&Root| copies.iter().any(|slot| has_top_block(slot, root));
        let is_idle = number != slots(node)[0];
        let mut known =
            roots.iter().map(|(_, root)| root).filter(|root| is_idle != (**root == node.args.root));
        let Some(root) = known.find(is_here) else { continue };
        match [0, 1].map(|index| is_whole(&copies[index], root)) {
            [true, true] => {}
            [false, false] => {
                findings.push(format!("the root in partition {number} is damaged on both disks"))
            }
            [is_first_whole, _] => {
                let (good, bad) = if is_first_whole { (0, 1) } else { (1, 0) };
                copy_root(&copies[good], &copies[bad], root)?;
                findings.push(format!("the root in partition {number} of {} was repaired", halves[bad].disk));
            }
        }
    }
    let devices = [Esp(File::open(halves[0].esp())?), Esp(File::open(halves[1].esp())?)];
    devices.iter().try_for_each(Device::sync)?;
    let (first, second) = (Editor::open(&devices[0])?, Editor::open(&devices[1])?);
    for path in our_files(&devices[0].0)? {
        if blob(&first, &path)? != blob(&second, &path)? {
            findings.push(format!("{path} differs between the two ESPs"));
        }
    }
    Ok(findings)
}

#[cfg(test)]
mod tests;
