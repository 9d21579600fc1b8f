//! Copies bytes to a device, and reads them back from the device itself.
//!
//! Writes go in order, as cheap sticks want them. Reading begins after the last, because on a stick that is smaller
//! than it claims, a late write lands on an early one.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::panic::resume_unwind;

use anyhow::{Result, bail, ensure};
use ashlar_image_builder::progress::Progress;
use memmap2::MmapMut;
use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};
use rustix::io::Errno;

/// Large enough for the kernel to keep several requests before the device.
const WRITE: usize = 8 << 20;
/// One huge page, which a device fills in one request.
const READ: usize = 2 << 20;
/// Waiting for the device this often keeps the progress bar true.
const WRITES_PER_SYNC: usize = 16;
/// Transfers that bypass the host's cache must be aligned to this, on the device and in memory.
const PAGE: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Piece<'a> {
    /// Where in the device.
    pub start: u64,
    pub bytes: &'a [u8],
}

fn cut<'a>(pieces: &[Piece<'a>], size: usize) -> Vec<Piece<'a>> {
    let parts = |piece: &Piece<'a>| piece.bytes.chunks(size).zip((piece.start..).step_by(size));
    pieces.iter().flat_map(parts).map(|(bytes, start)| Piece { start, bytes }).collect()
}

/// Returns once the device holds all of `pieces`.
pub fn store(device: &File, pieces: &[Piece], progress: &dyn Progress) -> Result<()> {
    bypass_cache(device, pieces)?;
    for stretch in cut(pieces, WRITE).chunks(WRITES_PER_SYNC) {
        for Piece { start, bytes } in stretch {
            match device.write_all_at(bytes, *start) {
                // How the kernel says that it cannot read a mapped file.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::FAULT) => {
                    bail!("cannot read the image")
                }
                outcome => outcome?,
            }
            progress.advance(bytes.len() as u64);
        }
        device.sync_data()?;
    }
    Ok(())
}

/// In two halves at once, so that the device reads for one while the other is compared.
pub fn compare(device: &File, pieces: &[Piece], progress: &dyn Progress) -> Result<()> {
    if !bypass_cache(device, pieces)? {
        // Otherwise the cache would answer.
        fadvise(device, 0, None, Advice::DontNeed)?;
    }
    let parts = cut(pieces, READ);
    let (first, second) = parts.split_at(parts.len() / 2);
    std::thread::scope(|scope| {
        let other = scope.spawn(|| check(device, second, progress));
        check(device, first, progress).and(other.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

/// Goes around the host's cache where the pieces and the file system allow that, and says whether they do.
fn bypass_cache(device: &File, pieces: &[Piece]) -> Result<bool> {
    let is_aligned = |Piece { start, bytes }: &Piece| {
        (start | (bytes.len() | bytes.as_ptr().addr()) as u64).is_multiple_of(PAGE)
    };
    let is_direct = pieces.iter().all(is_aligned) && fcntl_setfl(device, OFlags::DIRECT).is_ok();
    if !is_direct {
        fcntl_setfl(device, OFlags::empty())?;
    }
    Ok(is_direct)
}

fn check(device: &File, parts: &[Piece], progress: &dyn Progress) -> Result<()> {
    let mut room = MmapMut::map_anon(READ)?;
    if parts.len() > 1 {
        // Small pages are only slower.
        let _ = room.advise(memmap2::Advice::HugePage);
    }
    for &Piece { start, bytes } in parts {
        let found = &mut room[..bytes.len()];
        device.read_exact_at(found, start)?;
        ensure!(found == bytes, "it does not give back what was written near byte {start}");
        progress.advance(bytes.len() as u64);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ashlar_image_builder::progress::Silent;

    use super::*;

    #[test]
    fn pieces_of_any_alignment_arrive_and_nothing_else_changes() {
        let mut source = MmapMut::map_anon(WRITE + READ + 8192).unwrap();
        source.iter_mut().zip((0..=250).cycle()).for_each(|(byte, value)| *byte = value);
        let device = tempfile::tempfile().unwrap();
        for (start, bytes) in [(2 * PAGE, &source[..]), (PAGE, &source[1..4097]), (1, &[7; 3])] {
            let pieces = [Piece { start, bytes }];
            store(&device, &pieces, &Silent).and_then(|()| compare(&device, &pieces, &Silent)).unwrap();
        }

        let mut found = vec![0; 8192 + source.len()];
        device.read_exact_at(&mut found, 0).unwrap();
        assert_eq!(found[..5], [0, 7, 7, 7, 0]);
        assert!(found[4096..8192] == source[1..4097] && found[8192..] == source[..]);
    }

    #[test]
    fn an_image_that_cannot_be_read_is_told_from_a_device_that_cannot_be_written() {
        let [image, device] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        image.as_file().set_len(2 * PAGE).unwrap();
        let map = super::super::write::map(image.as_file()).unwrap();
        let error =
            |device| store(device, &[Piece { start: 0, bytes: &map }], &Silent).unwrap_err().to_string();
        let read_only = File::open(&device).unwrap();
        assert!(error(&read_only).contains("Bad file descriptor"));
        image.as_file().set_len(0).unwrap();
        assert_eq!(error(device.as_file()), "cannot read the image");
    }

    #[test]
    fn a_device_that_gives_back_something_else_is_noticed() {
        let device = tempfile::tempfile().unwrap();
        // The second piece lands on the first, as on a stick that is smaller than it claims.
        let pieces = [&[1; 4096], &[2; 4096]].map(|bytes| Piece { start: PAGE, bytes });
        store(&device, &pieces, &Silent).unwrap();
        let error = compare(&device, &pieces, &Silent).unwrap_err();
        assert_eq!(error.to_string(), "it does not give back what was written near byte 4096");
    }
}
