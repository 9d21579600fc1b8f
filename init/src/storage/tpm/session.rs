//! Salted sessions, which keep a secret from whoever listens on the TPM's bus.
//!
//! The salt is agreed by ECDH with the storage key, so only the TPM that holds that key learns the session's.

use std::io::{Read, Write};

use aes::Aes128;
use aes::cipher::KeyIvInit;
use anyhow::{Context, Result, ensure};
use p256::elliptic_curve::sec1::ToSec1Point;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::policy::name_of;
use super::wire::{ALG_NULL, Code, NULL, OWNER, Put, SHA256, Take, Tpm, empty_password, put};
use crate::storage::secret::{hmac, random};

/// AES-128 in CFB mode, as a TPMT_SYM_DEF.
const AES_CFB: [u8; 6] = [0, 0x06, 0, 128, 0, 0x43];
const CONTINUE: u8 = 0x01;

/// An object in the TPM.
pub struct Object {
    pub handle: u32,
    pub name: Vec<u8>,
}

/// The parent of sealed objects. The TPM derives the same one every time, until it is cleared.
pub struct StorageKey {
    pub object: Object,
    /// The public point's coordinates.
    x: Vec<u8>,
    y: Vec<u8>,
}

impl StorageKey {
    pub fn create(tpm: &mut Tpm<impl Read + Write>) -> Result<Self> {
        const ECC: u16 = 0x23;
        const NIST_P256: u16 = 3;
        // fixedTPM, fixedParent, sensitiveDataOrigin, userWithAuth, noDA, restricted, decrypt
        const ATTRIBUTES: u32 = 0x0003_0472;
        let kind = put().u16(ECC).u16(SHA256).u32(ATTRIBUTES).sized(&[]).raw(&AES_CFB);
        let kind = kind.u16(ALG_NULL).u16(NIST_P256).u16(ALG_NULL).0;
        let template = put().raw(&kind).sized(&[]).sized(&[]);
        let request = put().sized(&put().sized(&[]).sized(&[]).0).sized(&template.0).sized(&[]).u32(0);
        let reply = tpm.call(Code::CreatePrimary, &[OWNER], Some(empty_password()), &request).context(
            "the TPM makes no storage key; if another system gave it a password, clear it in the firmware's setup",
        )?;
        let public = Take(&reply.parameters).sized()?;
        let mut point =
            Take(public.strip_prefix(&kind[..]).context("the TPM made another kind of storage key")?);
        let object = Object { handle: reply.handle, name: name_of(public) };
        Ok(Self { object, x: point.sized()?.to_vec(), y: point.sized()?.to_vec() })
    }

    /// A new salt, and the public point from which the TPM works it out.
    fn salt(&self) -> Result<(Zeroizing<[u8; 32]>, Put)> {
        let padded =
            |coordinate: &[u8]| [&vec![0; 32usize.saturating_sub(coordinate.len())], coordinate].concat();
        let theirs = p256::PublicKey::from_sec1_bytes(&[vec![4], padded(&self.x), padded(&self.y)].concat())
            .ok()
            .context("the TPM's storage key is not on its curve")?;
        let ours = loop {
            if let Ok(key) = p256::SecretKey::from_slice(&*random::<32>()?) {
                break key;
            }
        };
        let point = ours.public_key().to_sec1_point(false);
        let (x, y) = point.as_bytes()[1..].split_at(32);
        // KDFe, for one block.
        let salt = Sha256::new()
            .chain_update(1u32.to_be_bytes())
            .chain_update(ours.diffie_hellman(&theirs).raw_secret_bytes())
            .chain_update(b"SECRET\0")
            .chain_update(x)
            .chain_update(&self.x);
        Ok((Zeroizing::new(salt.finalize().into()), put().sized(x).sized(y)))
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Hmac = 0,
    Policy = 1,
}

/// Which first parameter is encrypted. The values are the session attributes that ask for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Secret {
    InCommand = 0x20,
    InReply = 0x40,
}

pub struct Session {
    pub handle: u32,
    key: Zeroizing<[u8; 32]>,
    tpm_nonce: Vec<u8>,
}

/// KDFa, for 256 bits.
fn derive(key: &[u8], label: &[u8], newer: &[u8], older: &[u8]) -> Zeroizing<[u8; 32]> {
    Zeroizing::new(hmac(key, &[&1u32.to_be_bytes(), label, &[0], newer, older, &256u32.to_be_bytes()]))
}

impl Session {
    pub fn start(tpm: &mut Tpm<impl Read + Write>, storage_key: &StorageKey, kind: Kind) -> Result<Self> {
        let (salt, point) = storage_key.salt()?;
        let nonce = random::<32>()?;
        let request = put().sized(&*nonce).sized(&point.0).u8(kind as u8).raw(&AES_CFB).u16(SHA256);
        let reply = tpm.call(Code::StartAuthSession, &[storage_key.object.handle, NULL], None, &request)?;
        let tpm_nonce = Take(&reply.parameters).sized()?.to_vec();
        Ok(Self { handle: reply.handle, key: derive(&*salt, b"ATH", &tpm_nonce, &*nonce), tpm_nonce })
    }

    /// Encrypts or decrypts the contents of the TPM2B that `parameters` begin with.
    fn cipher(&self, secret: Secret, newer: &[u8], older: &[u8], parameters: &mut [u8]) -> Result<()> {
        let length = Take(parameters).sized()?.len();
        let contents = &mut parameters[2..][..length];
        let key_and_iv = derive(&*self.key, b"CFB", newer, older);
        let (key, iv) = (key_and_iv[..16].try_into()?, key_and_iv[16..].try_into()?);
        match secret {
            Secret::InCommand => cfb_mode::Encryptor::<Aes128>::new(key, iv).encrypt(contents),
            Secret::InReply => cfb_mode::Decryptor::<Aes128>::new(key, iv).decrypt(contents),
        }
        Ok(())
    }

    /// Runs a command on `object`, whose password is empty, and returns the reply's parameters.
    pub fn call(
        self,
        tpm: &mut Tpm<impl Read + Write>,
        code: Code,
        object: &Object,
        secret: Secret,
        mut parameters: Put,
    ) -> Result<Zeroizing<Vec<u8>>> {
        let nonce = random::<32>()?;
        let attributes = CONTINUE | secret as u8;
        if secret == Secret::InCommand {
            self.cipher(secret, &*nonce, &self.tpm_nonce, &mut parameters.0)?;
        }
        let hash = Sha256::digest(put().u32(code as u32).raw(&object.name).raw(&parameters.0).0);
        let proof = hmac(&*self.key, &[&hash, &*nonce, &self.tpm_nonce, &[attributes]]);
        let auth = put().u32(self.handle).sized(&*nonce).u8(attributes).sized(&proof);
        let reply = tpm.call(code, &[object.handle], Some(auth), &parameters)?;

        let mut auth = Take(&reply.authorization);
        let (tpm_nonce, attributes, proof) = (auth.sized()?, auth.raw(1)?, auth.sized()?);
        let hash = Sha256::digest(put().u32(0).u32(code as u32).raw(&reply.parameters).0);
        ensure!(
            proof == hmac(&*self.key, &[&hash, tpm_nonce, &*nonce, attributes]),
            "the TPM's reply to {code:?} was changed on its way"
        );
        let mut parameters = Zeroizing::new(reply.parameters);
        if secret == Secret::InReply {
            self.cipher(secret, tpm_nonce, &*nonce, &mut parameters)?;
        }
        Ok(parameters)
    }
}
