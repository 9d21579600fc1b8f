//! Decides whether a volume is to be encrypted, and whether it may be used as it is.

use ashlar_formats::storage::Encryption;

use super::volume::Found;

#[derive(Clone, Copy)]
pub struct Machine {
    pub tpm: bool,
    pub secure_boot: bool,
    /// The firmware remembers an encrypted state volume, which someone who had only the disk cannot undo.
    pub was_encrypted: bool,
}

const NO_TPM: &str = "encryption is \"required\", but the machine has no TPM 2.0; turn one on in the \
    firmware's setup, or set encryption = \"auto\" under [storage]";
const NO_SECURE_BOOT: &str = "encryption is \"required\", but Secure Boot is off, which makes a seal weak; \
    turn it on, or set encryption = \"auto\" under [storage]";
const IS_PLAIN: &str = "encryption is \"required\", but the volume is plain; `ashlar node reset` erases it and \
    makes an encrypted one, or set encryption = \"auto\" under [storage]";
const SWAPPED: &str = "this machine's state was encrypted, and this volume is not: it has been replaced, or has \
    lost its header; `ashlar node reset` erases it, or set encryption = \"off\" under [storage] to use it";
const LOST_TPM: &str = "this machine's state was encrypted, but its TPM is gone; turn that on again, or set \
    encryption = \"off\" under [storage]";

/// Whether the state volume is, or is to be, encrypted.
pub fn state(setting: Encryption, found: &Found, machine: Machine) -> Result<bool, &'static str> {
    match (setting, found) {
        (Encryption::Required, Found::Plain) => Err(IS_PLAIN),
        (Encryption::Required, Found::New) if !machine.tpm => Err(NO_TPM),
        (Encryption::Required, _) if !machine.secure_boot => Err(NO_SECURE_BOOT),
        (Encryption::Required, _) | (_, Found::Encrypted(_)) => Ok(true),
        (Encryption::Off, _) => Ok(false),
        (Encryption::Auto, Found::New) if machine.tpm => Ok(true),
        (Encryption::Auto, Found::New) if machine.was_encrypted => Err(LOST_TPM),
        (Encryption::Auto, Found::Plain) if machine.was_encrypted => Err(SWAPPED),
        (Encryption::Auto, _) => Ok(false),
    }
}

/// Whether a data volume is, or is to be, encrypted. Its key is kept in the state volume.
pub fn data(setting: Encryption, found: &Found, state_encrypted: bool) -> Result<bool, &'static str> {
    let wanted = setting == Encryption::Required || (setting == Encryption::Auto && state_encrypted);
    match found {
        Found::Encrypted(_) => Ok(true),
        Found::Plain if wanted => {
            Err("its volume is not encrypted; set encryption = \"off\" for it to use it so")
        }
        Found::New if wanted && !state_encrypted => Err(
            "its encryption is \"required\", but the state volume, which would keep its key, is not encrypted",
        ),
        Found::New | Found::Plain => Ok(wanted),
    }
}

#[cfg(test)]
mod tests {
    use Encryption::{Auto, Off, Required};

    use super::*;

    fn encrypted() -> Found {
        Found::Encrypted(
            serde_json::from_str(r#"{"tokens":{},"segments":{},"digests":{},"config":{}}"#).unwrap(),
        )
    }

    #[test]
    fn state_is_plain_only_where_it_never_was_encrypted_or_the_owner_says_so() {
        let machine = |tpm, secure_boot, was_encrypted| Machine { tpm, secure_boot, was_encrypted };
        for (row, (setting, found, machine, verdict)) in [
            (Auto, Found::New, machine(true, true, false), Ok(true)),
            (Auto, Found::New, machine(true, false, false), Ok(true)),
            (Auto, Found::New, machine(false, true, false), Ok(false)),
            (Auto, Found::New, machine(false, true, true), Err(LOST_TPM)),
            (Auto, Found::Plain, machine(true, true, false), Ok(false)),
            (Auto, Found::Plain, machine(true, true, true), Err(SWAPPED)),
            (Auto, encrypted(), machine(false, false, false), Ok(true)),
            (Required, Found::New, machine(true, true, false), Ok(true)),
            (Required, Found::New, machine(false, true, false), Err(NO_TPM)),
            (Required, Found::New, machine(true, false, false), Err(NO_SECURE_BOOT)),
            (Required, encrypted(), machine(true, false, true), Err(NO_SECURE_BOOT)),
            (Required, Found::Plain, machine(true, true, false), Err(IS_PLAIN)),
            (Off, Found::New, machine(true, true, true), Ok(false)),
            (Off, Found::Plain, machine(true, true, true), Ok(false)),
            (Off, encrypted(), machine(true, true, true), Ok(true)),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(state(setting, &found, machine), verdict, "row {row}");
        }
    }

    #[test]
    fn a_data_disk_follows_the_state_volume() {
        for (row, (setting, found, state_encrypted, verdict)) in [
            (Auto, Found::New, true, Some(true)),
            (Auto, Found::New, false, Some(false)),
            (Auto, Found::Plain, true, None),
            (Auto, Found::Plain, false, Some(false)),
            (Required, Found::New, false, None),
            (Required, Found::Plain, false, None),
            (Off, Found::New, true, Some(false)),
            (Off, encrypted(), false, Some(true)),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(data(setting, &found, state_encrypted).ok(), verdict, "row {row}");
        }
    }
}
