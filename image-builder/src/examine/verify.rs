//! Checks every signature and hash, from keys that the caller trusts down to each block of the root.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ashlar_formats::image::{ESP_NODE_CONFIG, INFO_PATH, ImageInfo};
use ashlar_formats::node_config::SignedConfig;
use ashlar_formats::release::{self, Blob, Release, check_root};
use ashlar_formats::signed::{Document, PublicKey};
use serde::Serialize;

use super::image::{self, Image, Kind, LARGEST_FILE, Opened};
use crate::assemble::erofs::Reader;
use crate::assemble::pe::Pe;
use crate::keys::certificate::Certificate;
use crate::keys::{self, public_keys};
use crate::progress::Progress;

#[derive(Default)]
pub struct Trusted {
    release: Vec<PublicKey>,
    db: Vec<Certificate>,
}

impl Trusted {
    /// Whichever of `release.pub` and `db.crt` the project has.
    pub fn of_project(project_dir: &Path) -> Result<Self> {
        let folder = project_dir.join(keys::FOLDER);
        let files: Vec<_> =
            ["release.pub", "db.crt"].iter().map(|name| folder.join(name)).filter(|f| f.exists()).collect();
        ensure!(
            !files.is_empty(),
            "there are no keys in {} to check against; name the project with -C, or give --key release.pub --key db.crt",
            folder.display()
        );
        Self::from_files(&files)
    }

    /// Each file is a list of release keys, or certificates for Secure Boot.
    pub fn from_files(files: &[PathBuf]) -> Result<Self> {
        let mut trusted = Self::default();
        for path in files {
            match Certificate::read_all(path) {
                Ok(certificates) => trusted.db.extend(certificates),
                Err(_) => trusted.release.extend(public_keys(path).with_context(|| {
                    format!("{} is neither a certificate nor a list of release keys", path.display())
                })?),
            }
        }
        Ok(trusted)
    }

    fn check_program(&self, program: &Pe) -> Result<()> {
        let claimed = program.claimed_signer();
        let certificate =
            self.db.iter().find(|certificate| claimed.as_ref() == Some(certificate)).or(self.db.first());
        program.verify(certificate.context("no certificate is given; add --key db.crt")?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Good,
    /// Nothing signs it, or no key for it was given.
    Unchecked,
    Bad,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub what: String,
    pub outcome: Outcome,
    pub detail: String,
}

impl Check {
    /// `result` says what was found to hold.
    fn new(what: &str, result: Result<impl Into<String>>) -> Self {
        match result {
            Ok(detail) => Self { what: what.into(), outcome: Outcome::Good, detail: detail.into() },
            Err(error) => Self { what: what.into(), outcome: Outcome::Bad, detail: format!("{error:#}") },
        }
    }

    fn unchecked(what: &str, why: &str) -> Self {
        Self { what: what.into(), outcome: Outcome::Unchecked, detail: why.into() }
    }
}

/// The file is good if none of the checks is [`Outcome::Bad`].
pub fn verify(path: &Path, trusted: &Trusted, progress: &dyn Progress) -> Result<Vec<Check>> {
    match image::open(path).with_context(|| format!("cannot verify {}", path.display()))? {
        Opened::Uki(uki) => {
            Ok(vec![Check::new("UKI", trusted.check_program(&uki).map(|()| "Secure Boot signature"))])
        }
        Opened::Image(mut image) => {
            ensure!(!trusted.release.is_empty(), "no release key is given; add --key release.pub");
            Ok(check_image(&mut image, trusted, progress))
        }
    }
}

fn open_document<D: Document>(image: &mut Image, path: &str, keys: &[PublicKey]) -> Result<(D, String)> {
    let (envelope, is_exact) = image.envelope(path)?.context("it is missing")?;
    let document = envelope.open(keys)?;
    ensure!(is_exact, "it was changed after it was signed");
    Ok((document, format!("signed by {}", envelope.signer().fingerprint())))
}

fn check_image(image: &mut Image, trusted: &Trusted, progress: &dyn Progress) -> Vec<Check> {
    let manifest = image.manifest_path();
    let opened =
        open_document(image, manifest, &trusted.release).and_then(|(release, signer): (Release, _)| {
            ensure!(
                release.format == release::FORMAT,
                "it is in format {}; use a newer ashlar",
                release.format
            );
            Ok((release, signer))
        });
    let (release, signer) = match opened {
        Ok(opened) => opened,
        Err(error) => return vec![Check::new(manifest, Err::<&str, _>(error))],
    };
    let mut checks = vec![Check::new(manifest, Ok(signer))];
    let listed = release.all_files();
    checks
        .extend(listed.iter().map(|&(path, blob)| Check::new(path, check_file(image, path, blob, trusted))));
    if trusted.db.is_empty() {
        checks.push(Check::unchecked("Secure Boot signatures", "no certificate is given; add --key db.crt"));
    }

    progress.step("Checking the root", Some(release.root.data_size));
    let root = image.root_place(&release.root).and_then(|place| {
        check_root(&mut image.device, place.start, &release.root, &mut |bytes| progress.advance(bytes))?;
        Ok(format!("every block, against {}", release.root.hash))
    });
    let root_is_good = root.is_ok();
    checks.push(Check::new("root", root));

    let others = image.esp_files().unwrap_or_else(|error| {
        checks.push(Check::new("ESP", Err::<&str, _>(error)));
        Vec::new()
    });
    for (path, _) in others {
        // FAT ignores letter case.
        let is = |other: &str| path.eq_ignore_ascii_case(other);
        if is(ESP_NODE_CONFIG) && root_is_good {
            checks.push(Check::new(&path, check_node_config(image, &release)));
        } else if !is(manifest) && !listed.iter().any(|(listed, _)| is(listed)) {
            checks.push(check_unlisted(&path, image.kind));
        }
    }
    checks
}

fn check_file(image: &mut Image, path: &str, blob: Blob, trusted: &Trusted) -> Result<&'static str> {
    let bytes = image.read(path, blob.size.min(LARGEST_FILE))?.context("it is missing")?;
    ensure!(Blob::of(&bytes) == blob, "it is not the file that the manifest lists");
    if !path.to_ascii_lowercase().ends_with(".efi") || trusted.db.is_empty() {
        return Ok("hash");
    }
    trusted.check_program(&Pe::parse(bytes)?)?;
    Ok("hash and Secure Boot signature")
}

/// A node trusts the owner keys in its root, so those are the ones to check against.
fn check_node_config(image: &mut Image, release: &Release) -> Result<String> {
    let place = image.root_place(&release.root)?;
    let info: ImageInfo =
        Reader::new(&mut image.device, place)?.json(INFO_PATH)?.context("the root lists no owner")?;
    let (config, signer): (SignedConfig, _) = open_document(image, ESP_NODE_CONFIG, &info.trust.owner)?;
    if config.image != info.name {
        bail!("it is for the image {:?}", config.image);
    }
    Ok(signer)
}

/// Nodes and firmware leave files on an ESP. Only those that the boot loader would act on are faults.
fn check_unlisted(path: &str, kind: Kind) -> Check {
    let lower = path.to_ascii_lowercase();
    if (lower.starts_with("efi/") || lower.starts_with("loader/")) && lower != "loader/random-seed" {
        return Check::new(
            path,
            Err::<&str, _>(anyhow!("it can change what this {kind} boots, and is not in the manifest")),
        );
    }
    Check::unchecked(path, "not in the manifest, and no part of the boot")
}
