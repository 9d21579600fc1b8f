//! Decides which disk was booted.
//!
//! State is made on that disk, so a guess could overwrite another. When two disks could be it, this says so
//! rather than choose. Device names and the order of probing count for nothing.

use ashlar_formats::cmdline::BootMode;
use uuid::Uuid;

/// A disk with a partition table, as far as this decision goes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seen {
    pub name: String,
    pub optical: bool,
    pub partition_guids: Vec<Uuid>,
    /// The partition that holds the wanted root.
    pub root: Option<u32>,
    /// First boot has made a state partition, and given the disk GUIDs of its own.
    pub has_state: bool,
    /// The id of the mirror that it is a half of.
    pub mirror: Option<Uuid>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoot {
    #[error(
        "no disk holds this image's root; if the disk's driver is missing, add it to the manifest's [kernel] boot_modules"
    )]
    NotYetSeen,
    #[error("the disk that was booted, {0}, does not hold this image's root; install the image again")]
    Missing(String),
    #[error(
        "{0} is a mirror's half that does not hold this version, and the other cannot be used; put the other back"
    )]
    Behind(String),
    #[error("cannot tell which disk was booted: {} are copies of one image, or paths to one disk that has no WWN; disconnect all but one", .0.join(" and "))]
    Twins(Vec<String>),
}

/// `booted_esp` is the GUID that the boot stub reports. A CD has none, nor has a boot without firmware.
///
/// A mirror's half is chosen even without the root, which the other half may have.
pub fn choose(disks: &[Seen], booted_esp: Option<Uuid>, mode: BootMode) -> Result<&Seen, NoRoot> {
    let could_be = |disk: &&Seen| match (booted_esp, mode) {
        (Some(guid), _) => disk.partition_guids.contains(&guid),
        (None, BootMode::Disk) => disk.root.is_some() && !disk.optical,
        // What was installed from a CD holds the same root as the CD.
        (None, _) => disk.root.is_some() && disk.optical,
    };
    match disks.iter().filter(could_be).collect::<Vec<_>>()[..] {
        [] => Err(NoRoot::NotYetSeen),
        [disk] if disk.root.is_some() || (disk.mirror.is_some() && mode == BootMode::Disk) => Ok(disk),
        [a, b] if a.mirror.is_some() && a.mirror == b.mirror && a.partition_guids != b.partition_guids => {
            Ok(if a.partition_guids < b.partition_guids { a } else { b })
        }
        [disk] => Err(NoRoot::Missing(disk.name.clone())),
        ref twins => Err(NoRoot::Twins(twins.iter().map(|disk| disk.name.clone()).collect())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn disk(name: &str, esp: u128, has_root: bool) -> Seen {
        let (partition_guids, root) = (vec![Uuid::from_u128(esp)], has_root.then_some(2));
        Seen { name: name.into(), optical: name.starts_with("sr"), partition_guids, root, ..Seen::default() }
    }

    #[test]
    fn the_rule_for_each_kind_of_boot() {
        use BootMode::{Disk, Installer};
        let twins = || Err(NoRoot::Twins(vec!["a".into(), "b".into()]));
        let half = |name, esp, has_root| Seen { mirror: Some(Uuid::max()), ..disk(name, esp, has_root) };
        for (disks, esp, mode, expected) in [
            (vec![half("a", 1, false), half("b", 2, true)], Some(1), Disk, Ok("a")),
            (vec![half("b", 2, true), half("a", 1, true)], None, Disk, Ok("a")),
            (vec![half("a", 1, true), half("b", 1, true)], Some(1), Disk, twins()),
            (vec![disk("a", 1, true), disk("b", 2, true)], Some(2), Disk, Ok("b")),
            (vec![disk("a", 1, true)], Some(2), Disk, Err(NoRoot::NotYetSeen)),
            (vec![disk("a", 1, true), disk("b", 1, true)], Some(1), Disk, twins()),
            (vec![disk("a", 1, true), disk("b", 1, false)], Some(1), Disk, twins()),
            (vec![disk("a", 1, false), disk("b", 2, true)], Some(1), Disk, Err(NoRoot::Missing("a".into()))),
            (vec![disk("a", 1, false), disk("b", 2, true), disk("sr0", 3, true)], None, Disk, Ok("b")),
            (vec![disk("a", 1, true), disk("b", 2, true)], None, Disk, twins()),
            (vec![disk("a", 1, true), disk("sr0", 2, true)], None, Installer, Ok("sr0")),
            (vec![disk("a", 1, true)], None, Installer, Err(NoRoot::NotYetSeen)),
        ] {
            let chosen = choose(&disks, esp.map(Uuid::from_u128), mode).map(|disk| disk.name.as_str());
            assert_eq!(chosen, expected, "{disks:?}");
        }
    }

    proptest! {
        #[test]
        fn order_never_changes_the_choice(kinds in prop::collection::vec((0..3u128, any::<bool>()), 0..5), esp in prop::option::of(0..3u128)) {
            let mut disks: Vec<_> = kinds.iter().enumerate().map(|(n, (esp, root))| disk(&n.to_string(), *esp, *root)).collect();
            let chosen = |disks: &[Seen]| choose(disks, esp.map(Uuid::from_u128), BootMode::Disk).ok().cloned();
            let before = chosen(&disks);
            disks.reverse();
            prop_assert_eq!(chosen(&disks), before);
        }
    }
}
