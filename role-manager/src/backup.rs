//! Backs up and restores one service's folder, while init keeps the service stopped.
//!
//! A backup is a tar archive of one folder with the service's name, encrypted with age.

use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_api::stream::{CHUNK_SIZE, queue};
use ashlar_api::tonic::{Status, Streaming};
use ashlar_api::v1::{Chunk, RestorePiece};
use ashlar_cluster::recovery::encrypting;
use ashlar_disk::restore;
use ashlar_formats::control::Request;
use ashlar_formats::service::STATE_FOLDERS;
use ashlar_formats::storage::identity::CLUSTER_SERVICES;
use ashlar_formats::text::is_name;
use futures_util::stream::{BoxStream, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Node;
use crate::init::Replies;

/// A task is left to finish.
const STOP_TIME: Duration = Duration::from_secs(3600);
/// The service is down meanwhile, so a client that stalls is not waited for.
const PIECE_TIME: Duration = Duration::from_secs(60);

fn refused(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

/// The service's folder, and what keeps it stopped.
async fn hold(node: &Node, service: &str) -> Result<(PathBuf, Replies<()>), Status> {
    if !is_name(service) {
        return Err(Status::invalid_argument("that is not the name of a service"));
    }
    if CLUSTER_SERVICES.contains(&service) && node.agent().is_some_and(|agent| agent.saved.borrow().is_some())
    {
        return Err(Status::invalid_argument("that service is the cluster's; see `ashlar cluster backup`"));
    }
    let mut hold = node.init.follow(Request::Hold { service: service.into() }).await?;
    timeout(STOP_TIME, hold.expect())
        .await
        .map_err(|_| Status::deadline_exceeded("the service is still running"))??;
    Ok((node.host.path(STATE_FOLDERS).join(service), hold))
}

/// Calls `visit` with all that `folder` holds, each folder before its contents.
fn walk(folder: &Path, mut visit: impl FnMut(&Path, fs::Metadata) -> Result<()>) -> Result<()> {
    let mut ahead = restore::contents(folder)?;
    while let Some(path) = ahead.pop() {
        let about = path.symlink_metadata()?;
        if about.is_dir() {
            for entry in fs::read_dir(&path)? {
                ahead.push(entry?.path());
            }
        }
        visit(&path, about).with_context(|| path.display().to_string())?;
    }
    Ok(())
}

struct Download(mpsc::Sender<Result<Chunk, Status>>);

impl Write for Download {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent =
            Handle::current().block_on(self.0.send_timeout(Ok(Chunk { data: bytes.into() }), PIECE_TIME));
        sent.map(|()| bytes.len()).map_err(|_| io::Error::other("the client has stopped reading"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn pack(folder: &Path, service: &str, recipient: &str, output: Download) -> Result<()> {
    ensure!(folder.exists(), "{service} has never run here, so it has no data");
    restore::finish(folder)?;
    let mut archive = tar::Builder::new(encrypting(recipient, BufWriter::with_capacity(CHUNK_SIZE, output))?);
    archive.follow_symlinks(false);
    archive.append_dir(service, folder)?;
    walk(folder, |path, about| {
        if about.is_dir() || about.is_file() || about.is_symlink() {
            archive.append_path_with_name(path, Path::new(service).join(path.strip_prefix(folder)?))?;
        }
        Ok(())
    })?;
    // Without this last piece, no part of the file decrypts as a whole.
    Ok(archive.into_inner()?.finish()?.flush()?)
}

pub async fn back_up(
    node: Arc<Node>,
    service: String,
) -> Result<BoxStream<'static, Result<Chunk, Status>>, Status> {
    let ((folder, hold), (sender, chunks)) = (hold(&node, &service).await?, queue());
    spawn_blocking(move || {
        let packed = pack(&folder, &service, &node.image.trust.recovery, Download(sender.clone()));
        drop(hold);
        if let Err(error) = packed {
            log::warn!("the backup of {service} has failed: {error:#}");
            let _ = Handle::current().block_on(sender.send_timeout(Err(refused(error)), PIECE_TIME));
        }
    });
    Ok(chunks.boxed())
}

/// Ends only after a piece that says it is the last.
struct Upload {
    pieces: Streaming<RestorePiece>,
    unread: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.position() == self.unread.get_ref().len() as u64 && !self.has_ended {
            let piece = Handle::current().block_on(timeout(PIECE_TIME, self.pieces.message()));
            let piece =
                piece.ok().and_then(Result::ok).flatten().ok_or(io::Error::other("the upload broke off"))?;
            (self.unread, self.has_ended) = (io::Cursor::new(piece.data), piece.is_last);
        }
        self.unread.read(buffer)
    }
}

fn unpack(folder: &Path, service: &str, draft: &Path, mut upload: Upload) -> Result<()> {
    let mut archive = tar::Archive::new(&mut upload);
    archive.set_preserve_ownerships(true);
    archive.set_preserve_permissions(true);
    archive.set_mask(0o4000);
    archive.unpack(draft)?;
    io::copy(&mut upload, &mut io::sink())?;
    let top = draft.join(service);
    let old = top.symlink_metadata().ok().filter(fs::Metadata::is_dir);
    let old = old.filter(|_| fs::read_dir(draft).is_ok_and(|entries| entries.count() == 1));
    let (from, to) =
        (old.with_context(|| format!("that is not a backup of {service}"))?.uid(), folder.metadata()?.uid());
    // Each node numbers its services' users itself.
    walk(&top, |path, about| {
        let mapped = |id| (id == from && from != to).then_some(to);
        Ok(lchown(path, mapped(about.uid()), mapped(about.gid()))?)
    })?;
    let aside = draft.join("lost+found");
    fs::rename(&top, &aside)?;
    for path in restore::contents(&aside)? {
        fs::rename(&path, draft.join(path.strip_prefix(&aside)?))?;
    }
    Ok(fs::remove_dir_all(aside)?)
}

fn replace(folder: &Path, first: &RestorePiece, upload: Upload) -> Result<()> {
    let service = &first.service;
    ensure!(folder.exists(), "{service} has no folder yet; let it start once");
    restore::finish(folder)?;
    let (mut has_data, device) = (false, folder.metadata()?.dev());
    walk(folder, |_, about| {
        has_data |= !about.is_dir();
        ensure!(
            about.dev() == device,
            "it is on another disk than the service's folder, which a restore needs whole"
        );
        Ok(())
    })?;
    ensure!(first.replace || !has_data, "{service} has data here; give --replace to delete that");
    let draft = restore::begin(folder)?;
    match unpack(folder, service, &draft, upload) {
        Ok(()) => Ok(restore::commit(folder)?),
        Err(error) => {
            restore::finish(folder).map_err(Into::into).and(Err(error.context("nothing was restored")))
        }
    }
}

/// Gives the service's name.
pub async fn restore(node: &Node, mut pieces: Streaming<RestorePiece>) -> Result<String, Status> {
    let first = timeout(PIECE_TIME, pieces.message()).await.unwrap_or(Ok(None))?;
    let mut first = first.ok_or_else(|| Status::invalid_argument("name the service"))?;
    let (folder, hold) = hold(node, &first.service).await?;
    let upload =
        Upload { pieces, unread: io::Cursor::new(std::mem::take(&mut first.data)), has_ended: first.is_last };
    let work = spawn_blocking(move || {
        let _until_done = hold;
        replace(&folder, &first, upload).map(|()| first.service)
    });
    work.await.unwrap_or_else(|panic| Err(panic.into())).map_err(refused)
}
