//! Fills the inactive slot, fetching only what neither slot holds.
//!
//! Nothing is remembered between attempts. What a broken transfer has written is found again by its hash. The
//! root is worked through in windows of a fixed size, so memory does not grow with it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use ashlar_formats::release::{Blob, check_root};
use ashlar_formats::units::as_usize;
use ashlar_formats::update::{Header, PIECE_SIZE, hash_range, pieces, read_range, steps};
use ashlar_formats::verity::{BLOCK_SIZE, Root, levels};
use ashlar_uefi::section_offsets;
use rustix::fs::{Advice, fadvise};
use sha2::{Digest, Sha256};

const WINDOW_BLOCKS: u64 = 16_384;
const BLOCK: usize = 4096;
/// A power cut loses at most this much of what was fetched.
const SYNC_EVERY: u64 = 8 * PIECE_SIZE;
const DAMAGED: &str = "the update is damaged; copy or build it again";

pub trait Source {
    /// At most [`PIECE_SIZE`] bytes of the update file.
    fn read(&mut self, range: Range<u64>) -> io::Result<Vec<u8>>;

    /// So many bytes of the root are in place. An error ends the transfer.
    fn reached(&mut self, _bytes: u64) -> io::Result<()> {
        Ok(())
    }
}

pub struct Transfer<'a, S> {
    pub header: &'a Header,
    pub source: &'a mut S,
    /// Where the header ends.
    pub base: u64,
    pub idle: &'a File,
    pub running: (&'a File, Root),
    pub fetched: u64,
}

/// Where the hashes of these blocks are.
fn leaves(root: &Root, blocks: Range<u64>) -> Range<u64> {
    let start = levels(root.data_size).last().map_or(0, |level| level.start);
    start + 32 * blocks.start..start + 32 * blocks.end
}

fn erase_top_block(slot: &File, root: &Root) -> io::Result<()> {
    let place = root.top_block_offset();
    if read_range(slot, place..place + BLOCK_SIZE).is_ok_and(|block| root.has_top_block(&block)) {
        slot.write_all_at(&[0; BLOCK], place)?;
    }
    slot.sync_data()
}

impl<S: Source> Transfer<'_, S> {
    /// Writes what it fetched only if `is_right`.
    fn fetch(&mut self, range: Range<u64>, is_right: impl FnOnce(&[u8]) -> bool) -> Result<()> {
        let (bytes, length) =
            (self.source.read(self.base + range.start..self.base + range.end)?, range.end - range.start);
        ensure!(
            bytes.len() as u64 == length && is_right(&bytes),
            "near byte {}, {DAMAGED}",
            self.base + range.start
        );
        self.idle.write_all_at(&bytes, range.start)?;
        self.fetched += length;
        if self.fetched % SYNC_EVERY < length {
            self.idle.sync_data()?;
        }
        Ok(())
    }

    fn fetch_whole(&mut self, place: Range<u64>, blob: Blob) -> Result<()> {
        if hash_range(self.idle, place.clone())? != blob {
            steps(place.clone()).try_for_each(|step| self.fetch(step, |_| true))?;
            ensure!(
                hash_range(self.idle, place.clone())? == blob,
                "after byte {}, {DAMAGED}",
                self.base + place.start
            );
        }
        Ok(())
    }

    fn fill_window(&mut self, blocks: Range<u64>) -> Result<()> {
        let hashes = read_range(self.idle, leaves(&self.header.root, blocks.clone()))?;
        let (hashes, _) = hashes.as_chunks::<32>();
        let fits = |index: usize, block: &[u8]| Sha256::digest(block)[..] == hashes[index];
        let place = |index: usize| (blocks.start + index as u64) * BLOCK_SIZE;

        // The running slot first: comparing two lists of hashes is cheaper than hashing the idle one.
        let mut by_hash: Vec<usize> = (0..hashes.len()).collect();
        by_hash.sort_by_key(|index| hashes[*index]);
        let (mut missing, (running, root)) = (vec![true; hashes.len()], self.running);
        let all_leaves = leaves(&root, 0..root.data_size / BLOCK_SIZE);
        for step in steps(all_leaves.clone()) {
            let Ok(held) = read_range(running, step.clone()) else { continue };
            for (number, hash) in ((step.start - all_leaves.start) / 32..).zip(held.as_chunks::<32>().0) {
                let first = by_hash.partition_point(|index| hashes[*index] < *hash);
                let mut wanted =
                    by_hash[first..].iter().take_while(|index| hashes[**index] == *hash).peekable();
                // A block that has gone bad is fetched like any other.
                if wanted.peek().is_some_and(|index| missing[**index])
                    && let Ok(block) = read_range(running, number * BLOCK_SIZE..(number + 1) * BLOCK_SIZE)
                    && Sha256::digest(&block)[..] == *hash
                {
                    for index in wanted {
                        self.idle.write_all_at(&block, place(*index))?;
                        missing[*index] = false;
                    }
                }
            }
        }
        for (index, is_missing) in missing.iter_mut().enumerate().filter(|(_, is_missing)| **is_missing) {
            *is_missing =
                !read_range(self.idle, place(index)..place(index + 1)).is_ok_and(|block| fits(index, &block));
        }

        let mut first = 0;
        for run in missing.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(as_usize(PIECE_SIZE) / BLOCK)) {
            if run[0] {
                let all_fit = |bytes: &[u8]| {
                    (first..).zip(bytes.chunks(BLOCK)).all(|(index, block)| fits(index, block))
                };
                self.fetch(place(first)..place(first + run.len()), all_fit)?;
            }
            first += run.len();
            self.source.reached(place(first))?;
        }
        self.idle.sync_data()?;
        // Or the copy would push the node's own data out of the cache.
        Ok(fadvise(self.idle, 0, None, Advice::DontNeed).and(fadvise(running, 0, None, Advice::DontNeed))?)
    }

    fn fill_uki(&mut self, (old, size): (&impl FileExt, u64)) -> Result<()> {
        let head = read_range(old, 0..size.min(BLOCK_SIZE)).unwrap_or_default();
        let held = pieces(&section_offsets(&head), size)
            .into_iter()
            .filter_map(|piece| Some((hash_range(old, piece.clone()).ok()?, piece)));
        let (held, mut start): (Vec<_>, _) = (held.collect(), self.header.uki_place().start);
        for piece in &self.header.uki_pieces {
            match held.iter().find(|(blob, _)| blob == piece) {
                Some((_, from)) => self.idle.write_all_at(&read_range(old, from.clone())?, start)?,
                None => self.fetch_whole(start..start + piece.size, *piece)?,
            }
            start += piece.size;
        }
        Ok(())
    }

    /// A root is found by its top block. So the inactive slot has that of no root that boots, until it is whole.
    fn disown(&self) -> io::Result<()> {
        let (new, (running_slot, running)) = (self.header.root, self.running);
        erase_top_block(self.idle, &running)?;
        erase_top_block(self.idle, &new)?;
        // The new root may once have been in the running slot, and have been larger than what replaced it.
        if new.top_block_offset() >= running.size() {
            erase_top_block(running_slot, &new)?;
        }
        Ok(())
    }

    /// Returns once all of it has been read back from the disk and found right. Gives the bytes that were
    /// fetched for the root.
    pub fn run(&mut self, running_uki: (&impl FileExt, u64), running_loader: &[u8]) -> Result<u64> {
        let (header, root) = (self.header, self.header.root);
        self.disown()?;
        self.fetch_whole(header.index_place(), header.index)?;
        let count = root.data_size / BLOCK_SIZE;
        for first in (0..count).step_by(as_usize(WINDOW_BLOCKS)) {
            self.fill_window(first..count.min(first + WINDOW_BLOCKS))?;
        }
        let for_root = self.fetched + 2 * BLOCK_SIZE;
        self.fill_uki(running_uki)?;
        if Blob::of(running_loader) == header.loader {
            self.idle.write_all_at(running_loader, header.loader_place().start)?;
        }
        self.fetch_whole(header.loader_place(), header.loader)?;
        self.idle.sync_data()?;
        self.fetch(root.data_size..header.index_place().start, |bytes| root.has_top_block(&bytes[BLOCK..]))?;
        self.idle.sync_data()?;
        fadvise(self.idle, 0, None, Advice::DontNeed)?;
        let checked =
            check_root(self.idle, 0, &root, &mut |_| {}).map_err(anyhow::Error::from).and_then(|()| {
                ensure!(
                    hash_range(self.idle, header.uki_place())? == header.uki,
                    "the UKI does not match its hash"
                );
                Ok(for_root)
            });
        let _ = fadvise(self.idle, 0, None, Advice::DontNeed);
        checked
            .inspect_err(|_| drop(self.disown()))
            .context("the inactive slot does not read back right; check the update and the disk")
    }
}

#[cfg(test)]
mod tests {
    use ashlar_formats::release::hash_tree;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Breaks once it has given so many bytes.
    struct Line(Vec<u8>, u64);

    impl Source for Line {
        fn read(&mut self, range: Range<u64>) -> io::Result<Vec<u8>> {
            self.1 = self.1.checked_sub(range.end - range.start).ok_or(io::ErrorKind::BrokenPipe)?;
            Ok(self.0[as_usize(range.start)..as_usize(range.end)].into())
        }
    }

    /// A root whose blocks are filled with these numbers.
    fn version(blocks: &[u16]) -> (Header, Vec<u8>) {
        let data: Vec<u8> = blocks.iter().flat_map(|number| number.to_le_bytes().repeat(BLOCK / 2)).collect();
        let (root, tree) =
            hash_tree(&Vec::from_iter(data.chunks(BLOCK).map(|block| Sha256::digest(block).into())));
        let ([uki, loader], index) =
            ([b"uki", b"ldr"].map(|bytes| Blob::of(bytes)), Blob::of(&tree[2 * BLOCK..]));
        let (name, version) = Default::default();
        let header = Header {
            format: 1,
            name,
            version,
            kubernetes: None,
            offers: None,
            root,
            index,
            uki,
            uki_pieces: vec![uki],
            loader,
        };
        (header, [&data, &tree, &b"ukildr"[..]].concat())
    }

    fn slot(bytes: &[u8]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).and_then(|()| file.set_len(4 << 20)).unwrap();
        file
    }

    fn transfer(idle: &File, old: &[u16], header: &Header, line: &mut Line) -> (Result<u64>, u64) {
        let (running, bytes) = version(old);
        let running = (&slot(&bytes), running.root);
        let mut transfer = Transfer { header, source: line, base: 0, idle, running, fetched: 0 };
        (transfer.run((&slot(b"old"), 3), b"old"), transfer.fetched)
    }

    #[test]
    fn what_is_left_of_a_root_in_the_running_slot_does_not_pass_for_it() {
        let [(large, old_bytes), (small, running_bytes)] =
            [300, 131].map(|end| version(&Vec::from_iter(1..end)));
        let (running, idle) = (slot(&old_bytes), slot(&[]));
        running.write_all_at(&running_bytes, 0).unwrap();
        let has_it = |slot| {
            let place = large.root.top_block_offset();
            large.root.has_top_block(&read_range(slot, place..place + BLOCK_SIZE).unwrap())
        };
        assert_eq!([&running, &idle].map(has_it), [true, false]);
        let source = &mut Line(old_bytes, u64::MAX);
        Transfer {
            header: &large,
            source,
            base: 0,
            idle: &idle,
            running: (&running, small.root),
            fetched: 0,
        }
        .run((&slot(b"old"), 3), b"old")
        .unwrap();
        assert_eq!([&running, &idle].map(has_it), [false, true]);
        check_root(&running, 0, &small.root, &mut |_| {}).unwrap();
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn only_new_blocks_travel_and_only_once(
            old in prop::collection::vec(1..300u16, 130..200),
            new in prop::collection::vec(1..400u16, 130..200),
            breaks_after in 0..300_000u64,
        ) {
            let ((header, bytes), idle) = (version(&new), slot(&[]));
            let (result, first) = transfer(&idle, &old, &header, &mut Line(bytes.clone(), breaks_after));
            let top = read_range(&idle, header.root.top_block_offset()..header.index_place().start).unwrap();
            prop_assert_eq!(header.root.has_top_block(&top), result.is_ok());
            let (again, second) = transfer(&idle, &old, &header, &mut Line(bytes.clone(), u64::MAX));
            prop_assert!(again.is_ok() && read_range(&idle, 0..bytes.len() as u64).unwrap() == bytes);
            let unknown = new.iter().filter(|block| !old.contains(block)).count() * BLOCK;
            let beside = bytes.len() - new.len() * BLOCK + if result.is_ok() { 2 * BLOCK } else { 0 };
            prop_assert_eq!(first + second, (unknown + beside) as u64);
        }

        #[test]
        fn a_changed_byte_is_never_taken(place in any::<prop::sample::Index>(), is_past_the_data: bool) {
            let (old, new): (Vec<_>, Vec<_>) = ((1..131).collect(), (200..330).collect());
            let ((header, mut bytes), idle) = (version(&new), slot(&[]));
            let from = if is_past_the_data { new.len() * BLOCK } else { 0 };
            let place = from + place.index(bytes.len() - from);
            bytes[place] ^= 1;
            prop_assert!(transfer(&idle, &old, &header, &mut Line(bytes, u64::MAX)).0.is_err());
            let top = read_range(&idle, header.root.top_block_offset()..header.index_place().start).unwrap();
            prop_assert!(!header.root.has_top_block(&top));
        }
    }
}
