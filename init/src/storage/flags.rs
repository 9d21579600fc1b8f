//! What the firmware remembers about this machine's storage, which someone who has only the disk cannot change.

use anyhow::Result;
use uuid::{Uuid, uuid};

use super::DISK_LIMIT;
use crate::{efi, task};

pub const VENDOR: Uuid = uuid!("6d1c8f0e-52b7-4a3d-8c94-e7a0b3f15d28");

/// A firmware variable that exists while something is so.
#[derive(Clone, Copy)]
pub struct Flag(&'static str);

/// This machine's state is encrypted.
pub const WAS_ENCRYPTED: Flag = Flag("AshlarStateEncrypted");
/// A person at the installer has agreed to volumes that are plain or weakly sealed.
pub const MAY_BE_WEAK: Flag = Flag("AshlarWeakStorage");

impl Flag {
    pub async fn is_set(self) -> bool {
        let read =
            task::blocking("reading a firmware variable", DISK_LIMIT, move || efi::read(VENDOR, self.0));
        read.await.is_ok_and(|value| value.is_some())
    }

    pub async fn set(self, wanted: bool) -> Result<()> {
        if self.is_set().await == wanted {
            return Ok(());
        }
        let write =
            move || if wanted { efi::write(VENDOR, self.0, &[1]) } else { efi::delete(VENDOR, self.0) };
        task::blocking("writing a firmware variable", DISK_LIMIT, write).await
    }
}
