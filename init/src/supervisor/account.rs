//! A user and a state folder for each service.
//!
//! The folder's owner is the only record of which user a service has. So a service keeps its files through
//! every change of image and roles, and no user is given out twice.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::duty::{self, lock};
use crate::files;

const FOLDERS: &str = "/var/lib/services";
const USERS: Range<u32> = 61_000..65_000;

/// The users of the services that have started in this boot.
static KNOWN: Mutex<BTreeMap<String, u32>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub struct Account {
    /// Of the user, and of its group.
    pub id: u32,
    pub folder: PathBuf,
}

/// A service that runs as root gets no name. The kubelet, for one, acts on finding a user of its own.
pub async fn open(service: &str, is_root: bool) -> Result<Account> {
    let service = service.to_owned();
    duty::blocking("making its state folder", Duration::from_secs(60), move || {
        let mut known = lock(&KNOWN);
        let folder = Path::new(FOLDERS).join(&service);
        let id = owner(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        if !is_root && known.insert(service, id) != Some(id) {
            write_names(&known)?;
        }
        Ok(Account { id, folder })
    })
    .await
}

fn owner(folder: &Path) -> Result<u32> {
    match fs::metadata(folder) {
        Ok(found) if USERS.contains(&found.uid()) => return Ok(found.uid()),
        Ok(_) => {}
        Err(_) => fs::create_dir_all(FOLDERS).and_then(|()| DirBuilder::new().mode(0o700).create(folder))?,
    }
    let taken =
        fs::read_dir(FOLDERS)?.map(|entry| Ok(entry?.metadata()?.uid())).collect::<Result<Vec<_>>>()?;
    let id = USERS.into_iter().find(|id| !taken.contains(id)).context("every service user is taken")?;
    chown(folder, Some(id), Some(id))?;
    File::open(folder)?.sync_all()?;
    Ok(id)
}

/// Writes the files that /etc/passwd and /etc/group link to.
pub fn publish() -> Result<()> {
    write_names(&lock(&KNOWN))
}

fn write_names(services: &BTreeMap<String, u32>) -> Result<()> {
    let mut users =
        String::from("root:x:0:0::/:/nonexistent\nnobody:x:65534:65534::/nonexistent:/nonexistent\n");
    let mut groups = String::from("root:x:0:\nnogroup:x:65534:\n");
    for (name, id) in services {
        users += &format!("{name}:x:{id}:{id}::{FOLDERS}/{name}:/nonexistent\n");
        groups += &format!("{name}:x:{id}:\n");
    }
    files::replace(Path::new("/run/ashlar/etc/passwd"), users.as_bytes(), 0o644)?;
    files::replace(Path::new("/run/ashlar/etc/group"), groups.as_bytes(), 0o644)
}
