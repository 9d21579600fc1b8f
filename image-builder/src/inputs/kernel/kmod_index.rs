//! The binary indexes that kmod's `modprobe` reads. A node has no kmod, but a pod may bring its own.
//!
//! Each is a trie, big-endian. A node is its prefix, its children by their next byte, and its values, each only if
//! a flag in the pointer to it says so.

use std::collections::BTreeMap;

use ashlar_formats::modules::{name_of, normalise};
use ashlar_formats::units::as_u32;

const MAGIC: u32 = 0xB007_F457;
const VERSION: u32 = 0x0002_0001;
const HAS_PREFIX: u32 = 1 << 31;
const HAS_VALUES: u32 = 1 << 30;
const HAS_CHILDREN: u32 = 1 << 29;

/// What is left of a key, and its values.
type Entry<'a> = (&'a [u8], &'a [String]);

/// Appends the node for `entries`, which are sorted, and gives the pointer to it.
fn node(file: &mut Vec<u8>, entries: &[Entry]) -> u32 {
    let [first, last] = [entries.first(), entries.last()].map(|entry| entry.map_or(&[][..], |entry| entry.0));
    let shared = first.iter().zip(last).take_while(|(a, b)| a == b).count();
    let (own, below) = entries.split_at(usize::from(!entries.is_empty() && first.len() == shared));
    let mut children = BTreeMap::new();
    for group in below.chunk_by(|a, b| a.0[shared] == b.0[shared]) {
        let rest: Vec<Entry> = group.iter().map(|(key, values)| (&key[shared + 1..], *values)).collect();
        children.insert(group[0].0[shared], node(file, &rest));
    }
    let mut pointer = as_u32(file.len());
    if shared > 0 {
        pointer |= HAS_PREFIX;
        file.extend([&first[..shared], b"\0"].concat());
    }
    if let (Some(&low), Some(&high)) = (children.keys().next(), children.keys().next_back()) {
        pointer |= HAS_CHILDREN;
        file.extend([low, high]);
        file.extend((low..=high).flat_map(|byte| children.get(&byte).unwrap_or(&0).to_be_bytes()));
    }
    if let [(_, values)] = own {
        pointer |= HAS_VALUES;
        file.extend(as_u32(values.len()).to_be_bytes());
        for (priority, value) in (0u32..).zip(*values) {
            file.extend([&priority.to_be_bytes(), value.as_bytes(), b"\0"].concat());
        }
    }
    pointer
}

fn index(pairs: impl Iterator<Item = (String, String)>) -> Vec<u8> {
    let mut all = BTreeMap::<String, Vec<String>>::new();
    pairs.filter(|(key, _)| key.is_ascii()).for_each(|(key, value)| all.entry(key).or_default().push(value));
    let mut file = [MAGIC, VERSION, 0].map(u32::to_be_bytes).concat();
    let root =
        node(&mut file, &Vec::from_iter(all.iter().map(|(key, values)| (key.as_bytes(), &values[..]))));
    file[8..12].copy_from_slice(&root.to_be_bytes());
    file
}

/// By file name, from the texts of modules.dep, modules.alias and modules.builtin.
pub fn files(dep: &str, alias: &str, builtin: &str) -> [(&'static str, Vec<u8>); 5] {
    let dependencies = dep.lines().filter_map(|line| Some((name_of(line.split_once(':')?.0), line.into())));
    let aliases = alias.lines().filter_map(|line| line.strip_prefix("alias ")?.rsplit_once(' '));
    [
        ("modules.dep.bin", index(dependencies)),
        ("modules.alias.bin", index(aliases.map(|(alias, name)| (normalise(alias), name.into())))),
        ("modules.builtin.bin", index(builtin.lines().map(|path| (name_of(path), String::new())))),
        ("modules.builtin.alias.bin", index(std::iter::empty())),
        ("modules.symbols.bin", index(std::iter::empty())),
    ]
}

/// Adds them beside the texts in `folder`.
pub fn add(root: &mut crate::inputs::root::Root, folder: &str) -> anyhow::Result<()> {
    use ashlar_formats::modules::{ALIAS_FILE, BUILTIN_FILE, DEP_FILE};

    let text = |file| root.text(&format!("{folder}/{file}")).map(Option::unwrap_or_default);
    for (file, bytes) in files(&text(DEP_FILE)?, &text(ALIAS_FILE)?, &text(BUILTIN_FILE)?) {
        root.put_own(&format!("{folder}/{file}"), crate::tree::Entry::bytes(bytes, 0o644))?;
    }
    Ok(())
}
