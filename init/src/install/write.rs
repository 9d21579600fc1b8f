//! Writes an installation to a disk.
//!
//! ```text
//! check the source → mark as unfinished → root, ESP → read both back → partition table → clear the mark
//! ```
//!
//! Wherever this is cut off, the disk is as it was, or counts as blank, or is complete. A mirror's two marks are cleared
//! last, and its first boot clears one that is left.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result, ensure};
use ashlar_disk::md::Superblock;
use ashlar_disk::{ESP_NUMBER, ESP_START, SLOT_A_START, STATE_NUMBER, Table, fat};
use ashlar_formats::release::check_root;
use ashlar_formats::verity::Root;
use rustix::fs::{Advice, fadvise};
use uuid::Uuid;

/// So much is written between syncs, which keeps memory free and the reported progress true.
const STRIDE: u64 = 32 << 20;
const FAULTY: &str = "the disk does not give back what was written; replace it";

pub trait Device: Read + Write + Seek {
    /// Returns once all writes are on the disk, and makes later reads come from there.
    fn settle(&mut self) -> io::Result<()>;
}

impl Device for File {
    fn settle(&mut self) -> io::Result<()> {
        self.sync_all()?;
        Ok(fadvise(&*self, 0, None, Advice::DontNeed)?)
    }
}

pub struct Job {
    pub root: Root,
    pub slot_size: u64,
    pub epoch: u64,
    /// For the ESP, by path.
    pub files: Vec<(String, Vec<u8>)>,
}

impl Job {
    /// `source` begins with the root. `say` is told of each step.
    pub fn write(
        &self,
        mut source: impl Read + Seek,
        target: &mut impl Device,
        sector_size: u32,
        say: &dyn Fn(&str),
    ) -> Result<()> {
        let table = self.table(sector_size, target.seek(SeekFrom::End(0))?)?;
        self.begin(&mut source, &mut [&mut *target], say)?;
        self.fill(source, target, &table, say)?;
        Ok(ashlar_disk::clear_marker(target, Device::settle)?)
    }

    /// The same for two disks. The state volume is as large as the smaller allows.
    pub fn write_mirror<D: Device>(
        &self,
        mut source: impl Read + Seek,
        mut targets: [&mut D; 2],
        sector_size: u32,
        say: &dyn Fn(&str),
    ) -> Result<()> {
        let size = targets[0].seek(SeekFrom::End(0))?.min(targets[1].seek(SeekFrom::End(0))?);
        let mut first = self.table(sector_size, size)?;
        first.make_half(STATE_NUMBER);
        let half = first.half().context("it has no state partition")?;
        let devices = [Uuid::new_v4(), Uuid::new_v4()];
        let superblocks =
            Superblock::pair(ashlar_disk::mirror_id(half.guid), devices, &half.name, self.epoch);
        self.begin(&mut source, &mut targets, say)?;
        let tables = [first.clone(), first.twin(Uuid::new_v4)];
        for ((target, table), superblock) in targets.iter_mut().zip(&tables).zip(&superblocks) {
            superblock.write(*target, half, Device::settle)?;
            self.fill(&mut source, *target, table, say)?;
            ensure!(Superblock::read(*target, half)?.as_ref() == Some(superblock), FAULTY);
        }
        Ok(targets.into_iter().try_for_each(|target| ashlar_disk::clear_marker(target, Device::settle))?)
    }

    /// The layout is complete, so that the first boot keeps the GUID that the boot entry names.
    fn table(&self, sector_size: u32, disk_size: u64) -> Result<Table> {
        let image = Table::image(sector_size, self.root.size(), [Uuid::nil(); 3]);
        Ok(image.finished(disk_size, self.slot_size, Uuid::new_v4)?)
    }

    fn begin<D: Device>(
        &self,
        source: impl Read + Seek,
        targets: &mut [&mut D],
        say: &dyn Fn(&str),
    ) -> Result<()> {
        say("checking the root");
        check_root(source, 0, &self.root, &mut |_| ())
            .context("the installer is damaged, and the disk is untouched")?;
        // The first goes last: while it holds the old installation, a reinstallation is still due.
        for target in targets.iter_mut().rev() {
            let size = target.seek(SeekFrom::End(0))?;
            ashlar_disk::mark_unfinished(*target, size, Device::settle)?;
        }
        Ok(())
    }

    /// Writes all but the end of the mark.
    fn fill(
        &self,
        mut source: impl Read + Seek,
        target: &mut impl Device,
        table: &Table,
        say: &dyn Fn(&str),
    ) -> Result<()> {
        let (disk_size, root_size, sector_size) =
            (target.seek(SeekFrom::End(0))?, self.root.size(), table.sector_size);
        let volume_id = table.partition(ESP_NUMBER).map_or(0, |esp| esp.guid.as_fields().0);
        source.rewind()?;
        target.seek(SeekFrom::Start(SLOT_A_START))?;
        let mut buffer = vec![0; 1 << 20];
        for done in (0..root_size).step_by(buffer.len()) {
            if done % STRIDE == 0 {
                target.settle()?;
                say(&format!("writing the root, {}%", done * 100 / root_size));
            }
            let chunk = &mut buffer[..usize::try_from(root_size - done)?.min(1 << 20)];
            source.read_exact(chunk)?;
            target.write_all(chunk)?;
        }
        let options = fat::Options { sector_size, volume_id, epoch: self.epoch };
        fat::write(&mut *target, ESP_START..SLOT_A_START, options, &self.files)
            .context("cannot write the ESP")?;
        target.settle()?;

        say("reading back");
        check_root(&mut *target, SLOT_A_START, &self.root, &mut |_| ()).context(FAULTY)?;
        for (path, bytes) in &self.files {
            let found =
                fat::read(&mut *target, ESP_START..SLOT_A_START, path, bytes.len() as u64).context(FAULTY)?;
            ensure!(found.as_ref() == Some(bytes), FAULTY);
        }
        table.write(target, disk_size, Device::settle)?;
        ensure!(Table::read(target, sector_size).context(FAULTY)? == *table, FAULTY);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;
    use std::os::unix::fs::FileExt;

    use ashlar_formats::cmdline::BootMode;
    use ashlar_formats::image::ESP_RELEASE;
    use ashlar_formats::install::ESP_RECORD;
    use ashlar_formats::release::hash_tree;
    use ashlar_formats::units::{GIB, MIB};
    use sha2::{Digest, Sha256};

    use super::super::choice::{Holds, Installation};
    use super::super::kit::tests::{image, manifest};
    use super::super::survey::holds;
    use super::*;

    /// A disk that loses power after so many writes, and drops writes to one place without a word.
    struct Faulty {
        file: File,
        writes_left: u32,
        dead_spot: u64,
    }

    impl Read for Faulty {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.file.read(buffer)
        }
    }

    impl Seek for Faulty {
        fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
            self.file.seek(to)
        }
    }

    impl Write for Faulty {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.writes_left = self.writes_left.checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?;
            let written = self.file.write(bytes)?;
            self.file.write_all_at(&[0], self.dead_spot).map(|()| written)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    impl Device for Faulty {
        fn settle(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn disk(writes_left: u32, dead_spot: u64) -> Faulty {
        let file = tempfile::tempfile().unwrap();
        file.set_len(GIB).unwrap();
        Faulty { file, writes_left, dead_spot }
    }

    fn job() -> (Job, Cursor<Vec<u8>>) {
        let (root, tree) = hash_tree(&[Sha256::digest([7; 4096]).into(); 300]);
        let files = vec![
            (ESP_RELEASE.into(), manifest(root, BootMode::Disk, 1)),
            (ESP_RECORD.into(), br#"{"format":1,"reinstall":3}"#.to_vec()),
        ];
        (Job { root, slot_size: 8 * MIB, epoch: 0, files }, Cursor::new([vec![7; 300 * 4096], tree].concat()))
    }

    #[test]
    fn an_install_that_is_cut_off_anywhere_leaves_a_blank_disk() {
        let (job, mut source) = job();
        for writes in 0.. {
            let mut disk = disk(writes, GIB / 4 * 3);
            let is_done = job.write(&mut source, &mut disk, 512, &|_| ()).is_ok();
            let found = holds(&disk.file, 512, &image("demo", 1)).unwrap();
            if is_done {
                assert!(writes > 10);
                return assert!(matches!(
                    found,
                    Holds::Installation(Installation { is_ours: true, reinstalls: 3, .. })
                ));
            }
            assert_eq!(found, Holds::Nothing, "after {writes} writes");
        }
    }

    #[test]
    fn a_mirror_that_is_cut_off_anywhere_is_blank_or_has_two_whole_halves() {
        let (job, mut source) = job();
        for writes in 0.. {
            let [mut first, mut second] = [u32::MAX, writes].map(|writes| disk(writes, GIB / 4 * 3));
            let is_done = job.write_mirror(&mut source, [&mut first, &mut second], 512, &|_| ()).is_ok();
            if holds(&first.file, 512, &image("demo", 1)).unwrap() != Holds::Nothing {
                let [a, b] = [&mut first, &mut second].map(|disk| {
                    let table = Table::read(disk, 512).unwrap();
                    Superblock::read(disk, table.half().unwrap()).unwrap().unwrap()
                });
                assert!(a.is_complete() && b.is_complete() && a.is_level_with(&b));
            }
            assert_eq!(holds(&second.file, 512, &image("demo", 1)).unwrap() != Holds::Nothing, is_done);
            if is_done {
                return assert!(writes > 10);
            }
        }
    }

    #[test]
    fn an_installation_is_told_by_its_name_key_and_sectors() {
        let ((job, source), mut disk) = (job(), disk(u32::MAX, GIB / 4 * 3));
        job.write(source, &mut disk, 4096, &|_| ()).unwrap();
        let found =
            |sector_size, name, key| holds(&disk.file, sector_size, &image(name, key)).unwrap().to_string();
        assert_eq!(found(4096, "demo", 1), "an installation of this image");
        assert_eq!(found(4096, "demo", 2), "an installation that these keys did not sign");
        assert_eq!(found(4096, "other", 1), "an installation of the image \"demo\"");
        assert!(matches!(holds(&disk.file, 512, &image("demo", 1)).unwrap(), Holds::Data(_)));
    }

    #[test]
    fn a_damaged_source_is_found_before_any_write() {
        let ((job, mut source), mut disk) = (job(), disk(1, 0));
        source.get_mut()[500_000] ^= 1;
        let error = job.write(source, &mut disk, 512, &|_| ()).unwrap_err();
        assert!(error.to_string().contains("untouched") && disk.writes_left == 1, "{error:#}");
    }

    #[test]
    fn a_disk_that_loses_a_write_is_not_finished() {
        let ((job, source), mut disk) = (job(), disk(u32::MAX, SLOT_A_START + 9));
        assert!(
            job.write(source, &mut disk, 512, &|_| ())
                .unwrap_err()
                .to_string()
                .contains("does not give back")
        );
        assert_eq!(holds(&disk.file, 512, &image("demo", 1)).unwrap(), Holds::Nothing);
    }
}
