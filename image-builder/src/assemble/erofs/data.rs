//! Writes the data of every file that is too large to lie beside its inode.

use anyhow::Result;
use rayon::prelude::*;

use super::inodes::Node;
use super::layout::{BLOCK, Extent};
use super::{Blocks, Sink, codec};
use crate::assemble::content;
use crate::contents::Compression;
use crate::progress::Progress;
use crate::tree::Content;

/// How much is compressed while as much again is being written. It bounds the memory.
const BATCH_SIZE: u64 = 8 << 20;

#[derive(Clone, Copy)]
struct Chunk<'a> {
    node: usize,
    content: &'a Content,
    offset: u64,
    size: u32,
}

fn pack(chunk: &Chunk, compression: Compression) -> Result<Blocks> {
    let bytes = content::read_part(chunk.content, chunk.offset, chunk.size.into())?;
    let a_block_less = bytes.len().next_multiple_of(BLOCK) - BLOCK;
    let packed = (a_block_less > 0).then(|| codec::compress(compression, &bytes, a_block_less)).flatten();
    Ok(Blocks::new(match packed {
        // The padding comes first, so that the data ends where its last block does.
        Some(packed) => {
            [&[0; BLOCK][..packed.len().next_multiple_of(BLOCK) - packed.len()], &packed].concat()
        }
        None => bytes.into_owned(),
    }))
}

pub fn write(
    nodes: &mut [Node],
    compression: Compression,
    sink: &mut Sink,
    progress: &dyn Progress,
) -> Result<()> {
    let chunk_size = u32::from(codec::chunk_blocks(compression)) * 4096;
    let large = nodes.iter().enumerate().filter(|(_, node)| !node.is_inline());
    let files: Vec<_> = large.filter_map(|(index, node)| Some((index, node.content()?))).collect();
    let mut chunks = files.into_iter().flat_map(|(node, content)| {
        (0..content.size()).step_by(chunk_size as usize).map(move |offset| {
            let size = u32::try_from(content.size() - offset).map_or(chunk_size, |rest| rest.min(chunk_size));
            Chunk { node, content, offset, size }
        })
    });

    let mut packed: Vec<(Chunk, Blocks)> = Vec::new();
    loop {
        let (mut batch, mut size) = (Vec::new(), 0);
        while size < BATCH_SIZE
            && let Some(chunk) = chunks.next()
        {
            size += u64::from(chunk.size);
            batch.push(chunk);
        }
        if batch.is_empty() && packed.is_empty() {
            return Ok(());
        }
        let store = |(chunk, blocks): (Chunk, Blocks)| {
            let (first_block, blocks) = (sink.append(&blocks)?, blocks.hashes.len().try_into()?);
            nodes[chunk.node].extents.push(Extent { first_block, blocks, size: chunk.size });
            progress.advance(chunk.size.into());
            anyhow::Ok(())
        };
        let (stored, next) = rayon::join(
            || packed.into_iter().try_for_each(store),
            || {
                batch
                    .into_par_iter()
                    .map(|chunk| Ok((chunk, pack(&chunk, compression)?)))
                    .collect::<Result<_>>()
            },
        );
        packed = stored.and(next)?;
    }
}
