//! A file tree in memory. File contents stay where they are until they are written out.
//!
//! Every path is absolute and normal, and every entry's parent is a folder in the tree.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Bytes(Cow<'static, [u8]>),
    /// A file on the host, and the size that it had when it was chosen.
    Host {
        path: PathBuf,
        size: u64,
    },
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Host { size, .. } => *size,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Dir,
    File(Content),
    Symlink(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub kind: Kind,
    /// Permission bits, with set-id and sticky.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// File capabilities, permitted and effective, as a mask.
    pub capabilities: u64,
}

impl Entry {
    pub fn new(kind: Kind, mode: u16) -> Self {
        Self { kind, mode, uid: 0, gid: 0, capabilities: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    entries: BTreeMap<String, Entry>,
}

impl Default for Tree {
    fn default() -> Self {
        Self { entries: BTreeMap::from([("/".into(), Entry::new(Kind::Dir, 0o755))]) }
    }
}

impl Tree {
    /// Puts `entry` at `path`, making the folders above it.
    pub fn insert(&mut self, path: &str, entry: Entry) -> anyhow::Result<()> {
        for (slash, _) in path.match_indices('/').skip(1) {
            self.entries.entry(path[..slash].into()).or_insert_with(|| Entry::new(Kind::Dir, 0o755));
        }
        self.entries.insert(path.into(), entry);
        Ok(())
    }

    /// Every entry in byte order of its path, so "/" is first and a folder comes before what it holds.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Entry)> {
        self.entries.iter().map(|(path, entry)| (path.as_str(), entry))
    }
}
