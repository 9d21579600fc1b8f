//! Reads back a root that the writer beside it made. The bytes are not trusted.

use std::collections::HashSet;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

use super::codec;
use super::layout::{self, BLOCK, DIRENT_SIZE, INDEX_ENTRY_SIZE, MAP_HEADER_SIZE, SLOT, SUPERBLOCK_OFFSET};
use crate::contents::Compression;

/// The largest file or folder that is read.
const LARGEST: u64 = 64 << 20;
const LONGEST_PATH: usize = 4096;

pub struct Reader<D> {
    disk: D,
    place: Range<u64>,
    inodes_start: u64,
    root_number: u64,
    pub compression: Compression,
}

pub struct FileSize {
    pub path: String,
    pub size: u64,
    /// After compression.
    pub stored: u64,
}

struct Inode {
    data_layout: u16,
    file_type: u64,
    size: u64,
    blocks: u64,
    /// Where the inode and its attributes end.
    end: u64,
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

impl<D: Read + Seek> Reader<D> {
    pub fn new(disk: D, place: Range<u64>) -> Result<Self> {
        let mut reader = Self { disk, place, inodes_start: 0, root_number: 0, compression: Compression::Lz4 };
        let superblock = reader.bytes(SUPERBLOCK_OFFSET as u64, 128)?;
        ensure!(number(&superblock[..4]) == u64::from(layout::MAGIC), "it is not an EROFS file system");
        reader.root_number = number(&superblock[14..16]);
        reader.inodes_start = number(&superblock[40..44]) * BLOCK as u64;
        if superblock[84] == 1 << layout::algorithm(Compression::Zstd) {
            reader.compression = Compression::Zstd;
        }
        Ok(reader)
    }

    fn bytes(&mut self, offset: u64, size: u64) -> Result<Vec<u8>> {
        let start = self.place.start.saturating_add(offset);
        ensure!(size <= LARGEST && start.saturating_add(size) <= self.place.end, "it points outside itself");
        let mut bytes = vec![0; usize::try_from(size)?];
        self.disk.seek(SeekFrom::Start(start))?;
        self.disk.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn inode(&mut self, inode_number: u64) -> Result<Inode> {
        let offset = self.inodes_start.saturating_add(inode_number.saturating_mul(SLOT as u64));
        let bytes = self.bytes(offset, SLOT as u64)?;
        let is_long = bytes[0] & 1 == 1;
        let attributes =
            Some(number(&bytes[2..4])).filter(|&units| units > 0).map_or(0, |units| 8 + units * 4);
        Ok(Inode {
            data_layout: (bytes[0] >> 1 & 7).into(),
            file_type: number(&bytes[4..6]) & 0o170_000,
            size: number(if is_long { &bytes[8..16] } else { &bytes[8..12] }),
            blocks: number(&bytes[16..20]),
            end: offset + if is_long { 64 } else { 32 } + attributes,
        })
    }

    fn data(&mut self, inode: &Inode) -> Result<Vec<u8>> {
        ensure!(inode.size <= LARGEST, "a file is too large to show");
        match inode.data_layout {
            layout::PLAIN => self.bytes(inode.blocks * BLOCK as u64, inode.size),
            layout::INLINE => self.bytes(inode.end, inode.size),
            layout::COMPRESSED => self.expand(inode),
            other => bail!("an inode has layout {other}, which `ashlar build` does not write"),
        }
    }

    fn expand(&mut self, inode: &Inode) -> Result<Vec<u8>> {
        let index_size = inode.size.div_ceil(BLOCK as u64) * INDEX_ENTRY_SIZE as u64;
        let index = self.bytes(inode.end.next_multiple_of(8) + MAP_HEADER_SIZE as u64, index_size)?;
        let (size, mut bytes) = (usize::try_from(inode.size)?, Vec::new());
        let chunk_size = usize::from(codec::chunk_blocks(self.compression)) * BLOCK;
        while bytes.len() < size {
            let entries = &index[bytes.len() / BLOCK * INDEX_ENTRY_SIZE..];
            let (start, length) = (number(&entries[4..8]) * BLOCK as u64, chunk_size.min(size - bytes.len()));
            if number(&entries[..2]) != u64::from(layout::HEAD) {
                bytes.extend(self.bytes(start, length as u64)?);
                continue;
            }
            let follower =
                entries.get(8..16).filter(|entry| number(&entry[..2]) == u64::from(layout::FOLLOWER));
            let blocks = follower.map_or(1, |entry| number(&entry[4..6]) % u64::from(layout::BLOCK_COUNT));
            let packed = self.bytes(start, blocks * BLOCK as u64)?;
            let padding = packed.iter().take_while(|&&byte| byte == 0).count();
            bytes.extend(codec::expand(self.compression, &packed[padding..], length)?);
        }
        Ok(bytes)
    }

    /// The names and inode numbers in a folder, without "." and "..".
    fn children(&mut self, folder: &Inode) -> Result<Vec<(String, u64)>> {
        let mut children = Vec::new();
        for block in self.data(folder)?.chunks(BLOCK) {
            let name_start =
                |index: usize| usize::try_from(number(block.get(index * DIRENT_SIZE + 8..)?.get(..2)?)).ok();
            let count = name_start(0).unwrap_or(0) / DIRENT_SIZE;
            for index in 0..count {
                let end = if index + 1 < count { name_start(index + 1) } else { Some(block.len()) };
                let name = name_start(index).zip(end).and_then(|(start, end)| block.get(start..end));
                let name = String::from_utf8_lossy(name.context("a folder is damaged")?);
                let name = name.trim_end_matches('\0');
                if name != "." && name != ".." {
                    children.push((name.into(), number(&block[index * DIRENT_SIZE..][..8])));
                }
            }
        }
        Ok(children)
    }

    /// What a JSON file holds. Links are not followed.
    pub fn json<T: DeserializeOwned>(&mut self, path: &str) -> Result<Option<T>> {
        let mut inode = self.inode(self.root_number)?;
        for part in path.split('/').filter(|part| !part.is_empty()) {
            let Some((_, child)) = self.children(&inode)?.into_iter().find(|(name, _)| name == part) else {
                return Ok(None);
            };
            inode = self.inode(child)?;
        }
        serde_json::from_slice(&self.data(&inode)?).map(Some).with_context(|| path.to_owned())
    }

    /// Every regular file.
    pub fn files(&mut self) -> Result<Vec<FileSize>> {
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        let mut waiting = vec![(String::new(), self.root_number)];
        while let Some((path, inode_number)) = waiting.pop() {
            ensure!(seen.insert(inode_number) && path.len() <= LONGEST_PATH, "its folders form a loop");
            let inode = self.inode(inode_number)?;
            let stored = if inode.data_layout == layout::COMPRESSED {
                inode.blocks * BLOCK as u64
            } else {
                inode.size
            };
            match inode.file_type {
                0o040_000 => {
                    waiting.extend(
                        self.children(&inode)?.into_iter().map(|(name, n)| (format!("{path}/{name}"), n)),
                    );
                }
                0o100_000 => files.push(FileSize { path, size: inode.size, stored }),
                _ => {}
            }
        }
        Ok(files)
    }
}
