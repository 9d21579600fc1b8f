//! Cuts the power at every sync of a copy from one ESP to another.

use std::cell::Cell;

use super::*;

/// Stops working after so many syncs. What a cut does to unsynced sectors is the editor's own test.
struct Mortal(File, Cell<u32>);

impl FileExt for Mortal {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        if self.1.get() == 0 { Err(io::ErrorKind::BrokenPipe.into()) } else { self.0.write_at(bytes, offset) }
    }
}

impl Device for Mortal {
    fn sync(&self) -> io::Result<()> {
        self.1.set(self.1.get().saturating_sub(1));
        Ok(())
    }
}

/// `ukis` are names, and each UKI holds its number. Every other file holds `age`.
fn esp(ukis: &str, age: &str) -> File {
    let (file, size) = (tempfile::tempfile().unwrap(), fat::least_size(0));
    file.set_len(ESP_SIZE).unwrap();
    let mut files: Vec<_> =
        ukis.split(' ').map(|name| (format!("{UKIS}/ashlar-{name}.efi"), &name[..1])).collect();
    let others = [ESP_LOADER, "ashlar/updates.json", &format!("ashlar/{age}"), "EFI/Vendor/log"];
    files.extend(others.map(|path| (path.into(), age)));
    fat::write(&file, 0..size, fat::Options { sector_size: 512, volume_id: 1, epoch: 0 }, &files).unwrap();
    file
}

fn copy(from: &File, to: &Mortal) -> Result<bool> {
    let (wanted, held) = (our_files(from)?, our_files(&to.0)?);
    copy_files((&Editor::open(from)?, &wanted), (&mut Editor::open(to)?, &held), Depth::Changes)
}

fn read(esp: &File, path: &str) -> Vec<u8> {
    fat::read(esp, 0..ESP_SIZE, path, 99).unwrap().unwrap()
}

#[test]
fn a_copy_that_is_cut_off_anywhere_leaves_a_disk_that_boots_and_can_be_finished() {
    for (old, new) in [("1", "1 2+2"), ("1 2+1-1", "1 2"), ("1 2", "2 3+2"), ("1", "4 5")] {
        let from = esp(new, "new");
        for syncs in 0.. {
            let to = Mortal(esp(old, "old"), syncs.into());
            let outcome = copy(&from, &to);
            assert!(outcome.as_ref().err().is_none_or(|error| !error.is::<Source>()));
            let ukis = entries(&Editor::open(&to).unwrap()).unwrap();
            assert!(ukis.iter().any(|uki| uki.tries_left.is_none()), "{old} to {new}, after {syncs}");
            assert!(ukis.iter().all(|uki| read(&to.0, &uki.path) == uki.number.to_string().as_bytes()));

            to.1.set(u32::MAX);
            copy(&from, &to).unwrap();
            assert_eq!(our_files(&to.0).unwrap(), our_files(&from).unwrap());
            assert_eq!([ESP_LOADER, "EFI/Vendor/log"].map(|path| read(&to.0, path)), [b"new", b"old"]);
            if let Ok(differed) = outcome {
                assert!(differed && syncs > 5 && !copy(&from, &to).unwrap());
                break;
            }
        }
    }
}
