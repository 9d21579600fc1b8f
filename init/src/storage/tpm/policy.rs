//! What a boot must show before the TPM gives a key back, and the digest that stands for it.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::wire::{ALG_NULL, Code, Put, SHA256, put};

pub const SECURE_BOOT_PCR: u8 = 7;
/// What the loader and the stub were given besides the UKI: command-line words, add-ons, credentials.
pub const EXTRAS_PCR: u8 = 12;

pub type Pcr = [u8; 32];

/// The name of the object with this public area.
pub fn name_of(public: &[u8]) -> Vec<u8> {
    put().u16(SHA256).raw(&Sha256::digest(public)).0
}

/// The RSA-2048 key that signs PCR 11 values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyKey {
    #[serde(with = "hex")]
    modulus: Vec<u8>,
}

// DER leaves one way to write such a key, so what surrounds the modulus is fixed.
const SPKI_START: &[u8] =
    b"\x30\x82\x01\x22\x30\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\x00\x03\x82\x01\x0f\x00";
const PKCS1_START: &[u8] = b"\x30\x82\x01\x0a\x02\x82\x01\x01\x00";
const PKCS1_END: &[u8] = b"\x02\x03\x01\x00\x01";

impl PolicyKey {
    pub fn from_pem(pem: &str) -> Result<Self> {
        let parse = || {
            let body = pem.split_once("PUBLIC KEY-----")?.1.split_once("-----END")?.0;
            let der = BASE64_STANDARD.decode(body.split_whitespace().collect::<String>()).ok()?;
            let pkcs1 = der.strip_prefix(SPKI_START).unwrap_or(&der);
            let modulus = pkcs1.strip_prefix(PKCS1_START)?.strip_suffix(PKCS1_END)?;
            (modulus.len() == 256).then(|| Self { modulus: modulus.to_vec() })
        };
        parse().context("a PCR policy key is an RSA-2048 public key in PEM form, and this is not one")
    }

    /// As in the signatures that the key makes.
    pub fn fingerprint(&self) -> String {
        hex::encode(Sha256::digest([PKCS1_START, &self.modulus, PKCS1_END].concat()))
    }

    /// As a TPMT_PUBLIC.
    pub(super) fn public(&self) -> Vec<u8> {
        const RSA: u16 = 1;
        // userWithAuth, decrypt, sign
        const ATTRIBUTES: u32 = 0x0006_0040;
        let kind = put().u16(RSA).u16(SHA256).u32(ATTRIBUTES).sized(&[]).u16(ALG_NULL).u16(ALG_NULL);
        kind.u16(2048).u32(65537).sized(&self.modulus).0
    }
}

/// What is asked of a boot besides a signed PCR 11.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Binding {
    /// PCR 7 and PCR 12 have these values.
    Firmware {
        #[serde(with = "hex")]
        pcr7: Pcr,
        #[serde(with = "hex")]
        pcr12: Pcr,
    },
    /// PCR 12 has this value, and the TPM's clock, in milliseconds, is below `deadline`.
    Until {
        #[serde(with = "hex")]
        pcr12: Pcr,
        deadline: u64,
    },
}

impl Binding {
    pub(super) fn pcrs(&self) -> &'static [u8] {
        match self {
            Self::Firmware { .. } => &[SECURE_BOOT_PCR, EXTRAS_PCR],
            Self::Until { .. } => &[EXTRAS_PCR],
        }
    }

    /// The digest of a session that has met this, after a PCR 11 policy that `key` signed.
    pub(super) fn digest(&self, key: &PolicyKey) -> [u8; 32] {
        let hash = |bytes: Put| -> [u8; 32] { Sha256::digest(bytes.0).into() };
        let step = |before: [u8; 32], code: Code| put().raw(&before).u32(code as u32);
        // The second hash takes in the policy reference, which is empty.
        let authorized =
            hash(put().raw(&hash(step([0; 32], Code::PolicyAuthorize).raw(&name_of(&key.public())))));
        let with_pcrs =
            |values: Put| hash(step(authorized, Code::PolicyPcr).pcrs(self.pcrs()).raw(&hash(values)));
        match self {
            Self::Firmware { pcr7, pcr12 } => with_pcrs(put().raw(pcr7).raw(pcr12)),
            Self::Until { pcr12, deadline } => {
                let comparison = hash(put().u64(*deadline).raw(&CLOCK_IS_BELOW));
                hash(step(with_pcrs(put().raw(pcr12)), Code::PolicyCounterTimer).raw(&comparison))
            }
        }
    }
}

/// For PolicyCounterTimer: the clock's offset in TPMS_TIME_INFO, and TPM_EO_UNSIGNED_LT.
pub(super) const CLOCK_IS_BELOW: [u8; 4] = [0, 8, 0, 5];
