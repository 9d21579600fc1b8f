//! Compresses and expands one chunk.

use std::cell::RefCell;
use std::ffi::c_int;

use anyhow::{Result, ensure};

use crate::contents::Compression;

const ZSTD_LEVEL: i32 = 3;

/// Larger chunks compress better and waste less in padding, but a read expands a whole chunk.
pub fn chunk_blocks(compression: Compression) -> u16 {
    match compression {
        Compression::Lz4 => 32,
        Compression::Zstd => 128,
    }
}

/// None if the result would be longer than `limit`.
pub fn compress(compression: Compression, bytes: &[u8], limit: usize) -> Option<Vec<u8>> {
    thread_local! {
        static ZSTD: RefCell<zstd::zstd_safe::CCtx<'static>> = RefCell::default();
    }
    let mut packed = vec![0; limit];
    let size = match compression {
        Compression::Lz4 => lz4(lz4_sys::LZ4_compress_default, bytes, &mut packed)?,
        Compression::Zstd => {
            ZSTD.with_borrow_mut(|zstd| zstd.compress(&mut packed[..], bytes, ZSTD_LEVEL)).ok()?
        }
    };
    packed.truncate(size);
    Some(packed)
}

pub fn expand(compression: Compression, packed: &[u8], size: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; size];
    let expanded = match compression {
        Compression::Lz4 => lz4(lz4_sys::LZ4_decompress_safe, packed, &mut bytes),
        Compression::Zstd => zstd::bulk::decompress_to_buffer(packed, &mut bytes).ok(),
    };
    ensure!(expanded == Some(size), "a compressed chunk is damaged");
    Ok(bytes)
}

type Lz4Function = unsafe extern "C" fn(*const lz4_sys::c_char, *mut lz4_sys::c_char, c_int, c_int) -> c_int;

#[allow(unsafe_code)]
fn lz4(function: Lz4Function, from: &[u8], to: &mut [u8]) -> Option<usize> {
    let (from_size, to_size) = (c_int::try_from(from.len()).ok()?, c_int::try_from(to.len()).ok()?);
    // SAFETY: both functions that are passed here stay within the two sizes, whatever the bytes are.
    let size = unsafe { function(from.as_ptr().cast(), to.as_mut_ptr().cast(), from_size, to_size) };
    usize::try_from(size).ok().filter(|&size| size > 0)
}
