//! Where Ashlar's partitions lie.
//!
//! ```text
//! built image   | table | 1 ESP | 2 root |
//! after a boot  | table | 1 ESP | 2 slot A     | 3 slot B     | 4 state            ... |
//! ```

use ashlar_formats::units::{ByteSize, GIB, MIB};
use uuid::{Uuid, uuid};

use super::{Partition, Table, md};

// The types are those of the Discoverable Partitions Specification.
pub const ESP_TYPE: Uuid = uuid!("c12a7328-f81f-11d2-ba4b-00a0c93ec93b");
pub const ROOT_TYPE: Uuid = uuid!("4f68bce3-e8cd-4db1-96e7-fbcaf984b709");
pub const STATE_TYPE: Uuid = uuid!("4d21b016-b534-45c2-a9fb-5c16e091fd2d");
/// The one partition of a data disk. A type of our own, so that no other system's volume passes for one.
pub const DATA_TYPE: Uuid = uuid!("a5b1a4d0-7c3e-4f59-9b62-1de08c47f3a6");
/// In place of either of the last two: one half of a mirror. A version that knows no mirrors will not open it.
const HALF_TYPE: Uuid = uuid!("3f0c6e52-91ad-4b7e-8d34-5ac2e7190b6f");

pub const ESP_NUMBER: u32 = 1;
pub const SLOT_A_NUMBER: u32 = 2;
pub const SLOT_B_NUMBER: u32 = 3;
pub const STATE_NUMBER: u32 = 4;

/// Partitions begin on a multiple of this, and this much is left for the table at each end of a disk.
pub const ALIGNMENT: u64 = MIB;
pub const ESP_START: u64 = ALIGNMENT;
pub const ESP_SIZE: u64 = 512 * MIB;
pub const SLOT_A_START: u64 = ESP_START + ESP_SIZE;
pub const LEAST_STATE_SIZE: u64 = 256 * MIB;

/// Set in a volume's flags until it is completely made. Only then may it be formatted.
pub const INITIALISING: u64 = 1 << 48;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error(
        "the disk is too small: it has {}, and two root slots of {} and the state need {}; use a larger \
         disk, or set a smaller slot_size under [disk] in ashlar.toml",
        ByteSize(*size), ByteSize(*slot), ByteSize(*needed)
    )]
    TooSmall { size: u64, slot: u64, needed: u64 },
    #[error("the disk's partitions are not those of an Ashlar image; write the image to the disk again")]
    Foreign,
}

fn align_up(size: u64) -> u64 {
    size.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)
}

/// The size of each root slot, given the manifest's setting and the size of the root with its verity tree.
pub fn slot_size(configured: Option<u64>, root_size: u64) -> u64 {
    align_up(configured.unwrap_or(root_size.saturating_mul(2).max(2 * GIB)).max(root_size))
}

/// The smallest disk on which a first boot succeeds.
pub fn least_disk_size(slot_size: u64) -> u64 {
    slot_size.saturating_mul(2).saturating_add(SLOT_A_START + LEAST_STATE_SIZE + ALIGNMENT)
}

/// Where the last partition of a disk ends.
fn usable_end(disk_size: u64) -> u64 {
    (disk_size / ALIGNMENT).saturating_sub(1) * ALIGNMENT
}

/// The id of the mirror that a volume with this GUID is, or would be, a half of. The halves' GUIDs differ only in
/// their last four bytes, so a half is known for one even if its superblock is lost.
pub fn mirror_id(guid: Uuid) -> Uuid {
    Uuid::from_u128(guid.as_u128() >> 32 << 32)
}

impl Partition {
    /// The id of its mirror, if it is a half.
    pub fn mirror(&self) -> Option<Uuid> {
        (self.kind == HALF_TYPE).then(|| mirror_id(self.guid))
    }
}

impl Table {
    /// The table of a built or freshly installed image, with GUIDs for the disk, the ESP and slot A. It fits
    /// on a disk of [`Self::image_size`].
    pub fn image(sector_size: u32, root_size: u64, [disk_guid, esp, root]: [Uuid; 3]) -> Self {
        let partitions = vec![
            partition(ESP_NUMBER, ESP_TYPE, esp, ESP_START, ESP_SIZE, "ashlar-esp"),
            partition(SLOT_A_NUMBER, ROOT_TYPE, root, SLOT_A_START, align_up(root_size), "ashlar-root-a"),
        ];
        Self { disk_guid, sector_size, partitions }
    }

    /// The size of a disk that just holds these partitions.
    pub fn image_size(&self) -> u64 {
        let end = self.partitions.iter().map(Partition::end).max().unwrap_or(ALIGNMENT);
        align_up(end).saturating_add(ALIGNMENT)
    }

    fn has(&self, number: u32, kind: Uuid) -> bool {
        self.partition(number).is_some_and(|partition| partition.kind == kind)
    }

    /// Whether this is an Ashlar system disk, before or after its first boot. Other systems use the same
    /// types, so the root's name counts too.
    pub fn is_ashlar(&self) -> bool {
        self.has(ESP_NUMBER, ESP_TYPE)
            && self.has(SLOT_A_NUMBER, ROOT_TYPE)
            && self.partition(SLOT_A_NUMBER).is_some_and(|root| root.name == "ashlar-root-a")
    }

    /// The state partition, once a first boot has made it.
    pub fn state(&self) -> Option<&Partition> {
        self.partition(STATE_NUMBER).filter(|partition| [STATE_TYPE, HALF_TYPE].contains(&partition.kind))
    }

    /// The state or data partition, if it is a mirror's half.
    pub fn half(&self) -> Option<&Partition> {
        self.state().or(self.data_volume()).filter(|partition| partition.kind == HALF_TYPE)
    }

    /// Makes a volume's partition a mirror's half, with room behind the volume for the superblock.
    pub fn make_half(&mut self, number: u32) {
        if let Some(volume) = self.partition_mut(number).filter(|volume| volume.kind != HALF_TYPE) {
            (volume.kind, volume.size) = (HALF_TYPE, volume.size.saturating_add(md::RESERVE));
        }
    }

    /// The table for the mirror's other disk: the same partitions, with GUIDs of their own.
    pub fn twin(&self, mut new_guid: impl FnMut() -> Uuid) -> Self {
        let mut twin = Self { disk_guid: new_guid(), ..self.clone() };
        for partition in &mut twin.partitions {
            let new = new_guid();
            // The lowest bit is set in what is mixed in, so the two never come out the same.
            let of_half = Uuid::from_u128(partition.guid.as_u128() ^ ((new.as_u128() & 0xffff_ffff) | 1));
            partition.guid = if partition.kind == HALF_TYPE { of_half } else { new };
        }
        twin
    }

    /// What first boot turns an image's table into: slot A grown, slot B and state added, every GUID new.
    pub fn finished(
        &self,
        disk_size: u64,
        slot_size: u64,
        mut new_guid: impl FnMut() -> Uuid,
    ) -> Result<Self, LayoutError> {
        let [esp, root] = &self.partitions[..] else { return Err(LayoutError::Foreign) };
        if !self.has(ESP_NUMBER, ESP_TYPE) || !self.has(SLOT_A_NUMBER, ROOT_TYPE) || esp.start > root.start {
            return Err(LayoutError::Foreign);
        }
        let slot = align_up(slot_size.max(root.size));
        let slot_b = align_up(root.start.saturating_add(slot));
        let state = slot_b.saturating_add(slot);
        let needed = state.saturating_add(LEAST_STATE_SIZE + ALIGNMENT);
        if disk_size < needed {
            return Err(LayoutError::TooSmall { size: disk_size, slot, needed });
        }
        let state_size = usable_end(disk_size) - state;
        let partitions = vec![
            Partition { guid: new_guid(), ..esp.clone() },
            Partition { guid: new_guid(), size: slot, ..root.clone() },
            partition(SLOT_B_NUMBER, ROOT_TYPE, new_guid(), slot_b, slot, "ashlar-root-b"),
            Partition {
                flags: INITIALISING,
                ..partition(STATE_NUMBER, STATE_TYPE, new_guid(), state, state_size, "ashlar-state")
            },
        ];
        Ok(Self { disk_guid: new_guid(), sector_size: self.sector_size, partitions })
    }

    /// Extends partition `number` to the end of a disk that has grown, unless another lies behind it. A
    /// mirror's half keeps its size.
    pub fn grow(&mut self, number: u32, disk_size: u64) {
        let last = self.partitions.iter_mut().max_by_key(|partition| partition.start);
        if let Some(last) = last.filter(|last| last.number == number && last.kind != HALF_TYPE) {
            last.size = last.size.max(usable_end(disk_size).saturating_sub(last.start));
        }
    }

    /// The table of a new data disk, with GUIDs for the disk and its one partition.
    pub fn data(sector_size: u32, disk_size: u64, name: &str, [disk_guid, guid]: [Uuid; 2]) -> Self {
        let size = usable_end(disk_size).saturating_sub(ALIGNMENT);
        let data = partition(1, DATA_TYPE, guid, ALIGNMENT, size, name);
        Self { disk_guid, sector_size, partitions: vec![Partition { flags: INITIALISING, ..data }] }
    }

    /// The partition of a data disk.
    pub fn data_volume(&self) -> Option<&Partition> {
        self.partition(1).filter(|partition| [DATA_TYPE, HALF_TYPE].contains(&partition.kind))
    }
}

fn partition(number: u32, kind: Uuid, guid: Uuid, start: u64, size: u64, name: &str) -> Partition {
    Partition { number, kind, guid, start, size, flags: 0, name: name.into() }
}
