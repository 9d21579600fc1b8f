//! The UKIs on the ESP, and the record of attempts beside them. Each step leaves a machine that boots.
//!
//! The boot loader starts the highest number that has tries left, and counts a try by renaming the file:
//! `ashlar-5+2.efi`, `ashlar-5+1-1.efi`, `ashlar-5+0-2.efi`. One that is kept is `ashlar-5.efi`. The names
//! decide what boots. The record only says which version a number is, and how the last attempt ended.

mod shim;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail, ensure};
use ashlar_disk::fat::editor::{Contents, Device, Editor};
use ashlar_formats::release::{Blob, ESP_FALLBACK_LOADER, ESP_LOADER, ESP_LOADER_CONF, loader_conf};
use ashlar_formats::shim::{MOK_MANAGER, SECOND_STAGE, beside};
use ashlar_formats::units::Span;
use ashlar_formats::update::{Header, Outcome, UpdateStatus, hash_range, read_range};
use serde::{Deserialize, Serialize};

use super::health::Baseline;

const FOLDER: &str = "EFI/Linux";
const RECORD: &str = "ashlar/updates.json";
const NEXT_LOADER: &str = "ashlar/next-loader.efi";
/// A second, so that one power cut does not cost an update.
const TRIES: u32 = 2;
const LARGEST_FILE: u64 = 4 << 20;
const DEFAULT_TIMEOUT: Span = Span::seconds(600);

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub number: u64,
    /// None for one that is kept.
    pub tries_left: Option<u32>,
    pub path: String,
}

impl Entry {
    pub fn name(&self) -> &str {
        &self.path[FOLDER.len() + 1..]
    }

    pub fn parse(name: &str) -> Option<Self> {
        let lower = name.to_ascii_lowercase();
        let stem = lower.strip_prefix("ashlar-")?.strip_suffix(".efi")?;
        let (number, tries_left) = match stem.split_once('+') {
            Some((number, counts)) => (number, Some(counts.split('-').next()?.parse().ok()?)),
            None => (stem, None),
        };
        Some(Self {
            number: number.parse::<u32>().ok()?.into(),
            tries_left,
            path: format!("{FOLDER}/{name}"),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u64,
    pub version: String,
    pub health_timeout: Span,
    #[serde(default)]
    pub baseline: Baseline,
    /// Set by the trial itself when it gives up.
    #[serde(default)]
    pub failure: Option<String>,
}

/// Versions on both sides of an update read it, so fields are only ever added, and what cannot be read is
/// taken as empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    format: u32,
    versions: BTreeMap<u64, String>,
    /// The numbers that have run, and know mirrors. A version that does not drops this field.
    know_mirrors: BTreeSet<u64>,
    attempt: Option<Attempt>,
    last: Option<Outcome>,
}

pub struct Entries<'a, D> {
    editor: Editor<'a, D>,
    record: Record,
    /// The number and the version that this boot runs.
    running: (u64, &'a str),
}

impl<'a, D: Device> Entries<'a, D> {
    pub fn open(esp: &'a D, running: (u64, &'a str)) -> Result<Self> {
        let mut entries = Self { editor: Editor::open(esp)?, record: Record::default(), running };
        entries.record =
            entries.read(RECORD)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        Ok(entries)
    }

    fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let file = self.editor.file(path)?.filter(|file| file.size <= LARGEST_FILE);
        Ok(file.map(|file| read_range(&file, 0..file.size)).transpose()?)
    }

    fn write(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        Ok(self.editor.put(path, (bytes, bytes.len() as u64), is(Blob::of(bytes)))?)
    }

    /// Of the boot loader's first copy.
    fn loader_path(&self) -> Result<String> {
        Ok(if self.has_shim()? { beside(ESP_LOADER, SECOND_STAGE) } else { ESP_LOADER.into() })
    }

    fn save(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        self.record.versions.insert(self.running.0, self.running.1.into());
        let present = self.all()?;
        self.record.versions.retain(|number, _| present.iter().any(|entry| entry.number == *number));
        self.record.know_mirrors.insert(self.running.0);
        self.record.know_mirrors.retain(|number| self.record.versions.contains_key(number));
        self.record.format = 1;
        change(&mut self.record);
        self.write(RECORD, &serde_json::to_vec(&self.record)?)
    }

    fn all(&self) -> Result<Vec<Entry>> {
        Ok(self.editor.names(FOLDER)?.iter().filter_map(|name| Entry::parse(name)).collect())
    }

    fn remove(&mut self, goes: impl Fn(&Entry) -> bool) -> Result<()> {
        Ok(self
            .all()?
            .iter()
            .filter(|entry| goes(entry))
            .try_for_each(|entry| self.editor.remove(&entry.path))?)
    }

    pub fn own(&self) -> Result<Entry> {
        let own = self.all()?.into_iter().filter(|entry| entry.number == self.running.0);
        own.min_by_key(|entry| entry.tries_left)
            .context("the UKI that was booted is no longer on the ESP; reboot")
    }

    /// Another that was kept.
    pub fn previous(&self) -> Result<Option<Entry>> {
        let kept =
            self.all()?.into_iter().filter(|it| it.number != self.running.0 && it.tries_left.is_none());
        Ok(kept.max_by_key(|entry| entry.number))
    }

    fn staged(&self) -> Result<Option<Entry>> {
        Ok(self
            .all()?
            .into_iter()
            .find(|it| it.number != self.running.0 && it.tries_left.is_some_and(|left| left > 0)))
    }

    fn version(&self, entry: &Entry) -> String {
        self.record.versions.get(&entry.number).cloned().unwrap_or_else(|| "unknown".into())
    }

    /// The attempt that this boot is, until it is kept.
    pub fn trial(&self) -> Result<Option<Attempt>> {
        let (number, version) = self.running;
        let recorded = self.record.attempt.clone().filter(|attempt| attempt.number == number);
        let unrecorded = || Attempt {
            number,
            version: version.into(),
            health_timeout: DEFAULT_TIMEOUT,
            baseline: Baseline::default(),
            failure: None,
        };
        Ok(self.own()?.tries_left.map(|_| recorded.unwrap_or_else(unrecorded)))
    }

    pub fn status(&self) -> Result<UpdateStatus> {
        let (staged, trial) = (self.staged()?, self.trial()?);
        Ok(UpdateStatus {
            number: staged.as_ref().map(|entry| entry.number).or(trial.as_ref().map(|trial| trial.number)),
            staged: staged.map(|entry| self.version(&entry)),
            settled: trial.is_none(),
            on_trial: trial.map(|_| "it has just started".into()),
            previous: self.previous()?.map(|entry| self.version(&entry)),
            last: self.record.last.clone(),
            in_cluster: false,
            channel: None,
        })
    }

    /// Records how the attempt ended, unless it is still staged or on trial. Writes nothing otherwise.
    pub fn conclude(&mut self) -> Result<()> {
        let Some(attempt) = self.record.attempt.clone() else { return Ok(()) };
        let number = attempt.number;
        if self.trial()?.is_some() || self.staged()?.is_some_and(|staged| staged.number == number) {
            return Ok(());
        }
        let failure = match self.all()?.iter().any(|entry| entry.number == number) {
            _ if number == self.running.0 => None,
            _ if attempt.failure.is_some() => attempt.failure,
            true => Some(format!(
                "it was started {TRIES} times, and each time crashed, hung or lost power before it was healthy"
            )),
            false => Some("it was cancelled or cut off before it was tried".into()),
        };
        // First, so that the reason is not lost with the entry that shows it.
        self.save(|record| record.attempt.iter_mut().for_each(|attempt| attempt.failure = failure.clone()))?;
        self.remove(|entry| entry.tries_left.is_some())?;
        if let Some(loader) = self.read(NEXT_LOADER)?.filter(|_| failure.is_none()) {
            self.write(&self.loader_path()?, &loader)?;
        }
        self.editor.remove(NEXT_LOADER)?;
        let last = Outcome { number, version: attempt.version, failure, log: Vec::new() };
        self.save(|record| (record.attempt, record.last) = (None, Some(last)))
    }

    pub fn keep(&mut self) -> Result<()> {
        let own = self.own()?;
        if own.tries_left.is_some() {
            self.editor.rename(&own.path, &format!("ashlar-{}.efi", own.number))?;
        }
        self.conclude()
    }

    /// Has the next boot go back. Says whether there is anything to go back to.
    pub fn give_up(&mut self, why: &str) -> Result<bool> {
        let (Some(trial), Some(_)) = (self.trial()?, self.previous()?) else { return Ok(false) };
        // The reason is worth less than the way back.
        let _ = self.save(|record| record.attempt = Some(Attempt { failure: Some(why.into()), ..trial }));
        let number = self.running.0;
        self.remove(|entry| entry.number == number).map(|()| true)
    }

    pub fn check_settled(&self) -> Result<()> {
        let cure = "wait until it is kept, or go back with `ashlar node rollback`";
        ensure!(self.trial()?.is_none(), "version {} is still on trial; {cure}", self.running.1);
        Ok(())
    }

    /// Drops the staged version, if there is one, and gives its name.
    pub fn unstage(&mut self) -> Result<Option<String>> {
        let staged = self.staged()?.map(|entry| self.version(&entry));
        if staged.is_some() {
            self.clear()?;
        }
        Ok(staged)
    }

    /// Leaves only the UKI that runs.
    pub fn clear(&mut self) -> Result<()> {
        self.check_settled()?;
        let own = self.own()?;
        self.remove(|entry| *entry != own)?;
        self.editor.remove(NEXT_LOADER)?;
        self.conclude()
    }

    fn begin(&mut self, version: &str, health_timeout: Span, baseline: Baseline) -> Result<(u64, String)> {
        let used = self
            .all()?
            .into_iter()
            .map(|entry| entry.number)
            .chain(self.record.last.as_ref().map(|it| it.number));
        let number = used.max().unwrap_or_default() + 1;
        self.save(|record| {
            record.versions.insert(number, version.into());
            record.attempt =
                Some(Attempt { number, version: version.into(), health_timeout, baseline, failure: None });
        })?;
        Ok((number, format!("ashlar-{number}+{TRIES}.efi")))
    }

    /// Copies the boot files from behind the root in `slot`. The UKI's name appears last.
    pub fn activate(
        &mut self,
        mut slot: &File,
        header: &Header,
        timeout: Span,
        baseline: Baseline,
    ) -> Result<u64> {
        self.clear()?;
        let (number, name) = self.begin(&header.version, timeout, baseline)?;
        let mut files = vec![(format!("{FOLDER}/{name}"), header.uki_place(), header.uki)];
        if self.read(&self.loader_path()?)?.is_none_or(|loader| Blob::of(&loader) != header.loader) {
            files.insert(0, (NEXT_LOADER.into(), header.loader_place(), header.loader));
        }
        for (path, place, blob) in files {
            slot.seek(SeekFrom::Start(place.start))?;
            self.editor
                .put(&path, (slot.take(blob.size), blob.size), is(blob))
                .with_context(|| format!("cannot write {path}"))?;
        }
        Ok(number)
    }

    /// For a node with a mirror, which a version from before them could not open.
    pub fn check_previous_knows_mirrors(&self) -> Result<()> {
        match self.previous()?.filter(|previous| !self.record.know_mirrors.contains(&previous.number)) {
            Some(previous) => bail!(
                "version {} knows no mirrors, and could not open this node's disks; build it again with this release \
                 of ashlar, and update to it with --allow-older",
                self.version(&previous)
            ),
            None => Ok(()),
        }
    }

    /// Tries the previous version as if it were new, so that the node returns if it no longer works.
    pub fn try_previous(&mut self, timeout: Span, baseline: Baseline) -> Result<(u64, String)> {
        let previous = self
            .previous()?
            .context("there is no earlier version on this node; update to it with --allow-older")?;
        let version = self.version(&previous);
        let (number, name) = self.begin(&version, timeout, baseline)?;
        self.editor.rename(&previous.path, &name)?;
        Ok((number, version))
    }

    /// Replaces the settings that a disk of the first release has, and says whether it had them.
    pub fn mend_loader_conf(&mut self) -> Result<bool> {
        let Some(old) = self.read(ESP_LOADER_CONF)?.filter(|conf| conf.starts_with(b"timeout 0\n")) else {
            return Ok(false);
        };
        self.write(ESP_LOADER_CONF, loader_conf(old.ends_with(b"secure-boot-enroll if-safe\n")).as_bytes())?;
        Ok(true)
    }

    /// Brings the second copy of the loader, and of shim, up to date. Says whether it was not.
    pub fn spread_loader(&mut self) -> Result<bool> {
        let copies = [ESP_LOADER, ESP_FALLBACK_LOADER];
        let beside_shim = [SECOND_STAGE, MOK_MANAGER].map(|name| copies.map(|copy| beside(copy, name)));
        let mut was_behind = false;
        // Shim goes last, because a new one may revoke the old loader.
        for [first, second] in beside_shim.into_iter().chain([copies.map(String::from)]) {
            let old = self.read(&second)?;
            if let Some(newer) = self.read(&first)?.filter(|file| Some(file) != old.as_ref()) {
                self.write(&second, &newer)?;
                was_behind = true;
            }
        }
        Ok(was_behind)
    }
}

fn is<D: Device>(blob: Blob) -> impl FnOnce(&Contents<'_, D>) -> io::Result<()> {
    move |written| match hash_range(written, 0..written.size)? == blob {
        true => Ok(()),
        false => Err(io::Error::other("it does not read back as it should be; check the disk")),
    }
}

#[cfg(test)]
mod tests;
