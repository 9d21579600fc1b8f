//! Copies bytes to a device, and reads them back from the device itself.
//!
//! Writes go in order, as cheap sticks want them. Reading begins after the last, because on a stick that is smaller
//! than it claims, a late write lands on an early one.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::panic::resume_unwind;
use std::sync::mpsc::channel;

use anyhow::{Context, Result, ensure};
use ashlar_image_builder::progress::Progress;
use memmap2::MmapMut;
use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};

/// One huge page, which a device takes in one piece.
const CHUNK: usize = 2 << 20;
/// How many chunks are on their way to the device at once.
const BUFFERS: usize = 3;
/// Waiting for the device this often keeps the progress bar true.
const CHUNKS_PER_SYNC: usize = 64;
/// Transfers that bypass the host's cache must be aligned to this.
const PAGE: u64 = 4096;

pub struct Piece {
    pub place: Range<u64>,
    /// None for what the image has at the same place.
    pub bytes: Option<Vec<u8>>,
}

impl Piece {
    pub fn of(start: u64, bytes: Vec<u8>) -> Self {
        Self { place: start..start + bytes.len() as u64, bytes: Some(bytes) }
    }
}

/// A piece, and where in the device one chunk of it begins.
type Chunk<'a> = (&'a Piece, u64);

pub struct Transfer<'a> {
    pub image: &'a File,
    pub device: &'a File,
}

fn chunks(pieces: &[Piece]) -> Vec<Chunk<'_>> {
    pieces.iter().flat_map(|piece| piece.place.clone().step_by(CHUNK).map(move |at| (piece, at))).collect()
}

fn buffer() -> Result<MmapMut> {
    let buffer = MmapMut::map_anon(CHUNK)?;
    // Small pages are only slower.
    let _ = buffer.advise(memmap2::Advice::HugePage);
    Ok(buffer)
}

impl Transfer<'_> {
    /// Returns once the device holds all of `pieces`. The next chunk is loaded while the device takes the last.
    pub fn store(&self, pieces: &[Piece], progress: &dyn Progress) -> Result<()> {
        self.bypass_cache(pieces)?;
        let chunks = &chunks(pieces);
        std::thread::scope(|scope| {
            let ((to_loader, empty), (to_writer, full)) = (channel(), channel());
            for _ in chunks.iter().take(BUFFERS) {
                to_loader.send(buffer()?)?;
            }
            scope.spawn(move || {
                chunks.iter().zip(empty).try_for_each(|(&chunk, mut room): (_, MmapMut)| {
                    let length = self.load(chunk, &mut room).map(<[u8]>::len);
                    to_writer.send((room, length)).ok()
                })
            });
            for stretch in chunks.chunks(CHUNKS_PER_SYNC) {
                for &(_, at) in stretch {
                    let (room, length) = full.recv()?;
                    let bytes = &room[..length?];
                    self.device.write_all_at(bytes, at)?;
                    progress.advance(bytes.len() as u64);
                    // The loader ends before the last chunks are written.
                    let _ = to_loader.send(room);
                }
                self.device.sync_data()?;
            }
            Ok(())
        })
    }

    /// In two halves at once, so that the device reads for one while the other is compared.
    pub fn compare(&self, pieces: &[Piece], progress: &dyn Progress) -> Result<()> {
        if !self.bypass_cache(pieces)? {
            // Otherwise the cache would answer.
            fadvise(self.device, 0, None, Advice::DontNeed)?;
        }
        let chunks = chunks(pieces);
        let (first, second) = chunks.split_at(chunks.len() / 2);
        std::thread::scope(|scope| {
            let other = scope.spawn(|| self.check(second, progress));
            self.check(first, progress).and(other.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    /// Goes around the host's cache where the pieces and the file system allow that, and says whether they do.
    fn bypass_cache(&self, pieces: &[Piece]) -> Result<bool> {
        let is_aligned = pieces.iter().all(|piece| (piece.place.start | piece.place.end) % PAGE == 0);
        let is_direct = is_aligned && fcntl_setfl(self.device, OFlags::DIRECT).is_ok();
        if !is_direct {
            fcntl_setfl(self.device, OFlags::empty())?;
        }
        Ok(is_direct)
    }

    fn load<'a>(&self, (Piece { place, bytes }, at): Chunk, room: &'a mut [u8]) -> Result<&'a [u8]> {
        let room = &mut room[..usize::try_from(place.end - at)?.min(CHUNK)];
        match bytes {
            Some(bytes) => room.copy_from_slice(&bytes[usize::try_from(at - place.start)?..][..room.len()]),
            None => self.image.read_exact_at(room, at).context("cannot read the image")?,
        }
        Ok(room)
    }

    fn check(&self, chunks: &[Chunk], progress: &dyn Progress) -> Result<()> {
        let (mut wanted, mut found) = (buffer()?, buffer()?);
        for &chunk in chunks {
            let (wanted, at) = (self.load(chunk, &mut wanted)?, chunk.1);
            let found = &mut found[..wanted.len()];
            self.device.read_exact_at(found, at)?;
            ensure!(found == wanted, "it does not give back what was written near byte {at}");
            progress.advance(wanted.len() as u64);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ashlar_image_builder::progress::Silent;

    use super::*;

    #[test]
    fn pieces_of_any_alignment_arrive_and_nothing_else_changes() {
        let size = 3 * CHUNK + 8192;
        let source: Vec<u8> = (0..=250).collect::<Vec<_>>().repeat(size / 251 + 1);
        let [image, device] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        image.write_all_at(&source, 0).unwrap();
        let transfer = Transfer { image: &image, device: &device };
        for piece in [Piece { place: PAGE..size as u64, bytes: None }, Piece::of(1, vec![7; 3])] {
            let pieces = [piece];
            transfer.store(&pieces, &Silent).and_then(|()| transfer.compare(&pieces, &Silent)).unwrap();
        }

        let mut found = vec![0; size];
        device.read_exact_at(&mut found, 0).unwrap();
        assert!(found[..5] == [0, 7, 7, 7, 0] && found[4096..] == source[4096..size]);
    }

    #[test]
    fn a_failure_on_either_side_ends_the_transfer() {
        let [image, device] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let image = image.as_file();
        image.set_len(8 * CHUNK as u64).unwrap();
        let pieces = [Piece { place: 0..16 * CHUNK as u64, bytes: None }];
        let error = |device| Transfer { image, device }.store(&pieces, &Silent).unwrap_err().to_string();
        let read_only = File::open(&device).unwrap();
        assert_eq!(error(device.as_file()), "cannot read the image");
        assert!(error(&read_only).contains("Bad file descriptor"));
    }

    #[test]
    fn a_device_that_gives_back_something_else_is_noticed() {
        let [image, device] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        // The second piece lands on the first, as on a stick that is smaller than it claims.
        let pieces = [1, 2].map(|byte| Piece::of(PAGE, vec![byte; 4096]));
        let transfer = Transfer { image: &image, device: &device };
        transfer.store(&pieces, &Silent).unwrap();
        let error = transfer.compare(&pieces, &Silent).unwrap_err();
        assert_eq!(error.to_string(), "it does not give back what was written near byte 4096");
    }
}
