//! What the installer is told, and what it leaves behind.

use serde::{Deserialize, Serialize};
use uuid::{Uuid, uuid};

use crate::ConfigError;
use crate::disk::Selector;

/// The name of an installer medium's root partition. It keeps a medium from passing for an installation.
pub const MEDIUM_ROOT_NAME: &str = "ashlar-installer";
/// Among the ISO's files: its ESP, and its root with the tree. A stick with copies of these installs too.
pub const ISO_ESP: &str = "ESP.IMG";
pub const ISO_ROOT: &str = "ROOT.IMG";
/// On an installed disk's ESP: [`Record`], as JSON.
pub const ESP_RECORD: &str = "ashlar/installed.json";
pub const RECORD_FORMAT: u32 = 1;

/// The vendor of the firmware's own variables.
pub const GLOBAL_VARIABLE: Uuid = uuid!("8be4df61-93ca-11d2-aa0d-00e098032b8c");
/// The variables that hold Secure Boot's keys, in the order of enrolment: writing PK ends setup mode.
pub const KEY_VARIABLES: [(&str, Uuid); 3] = [
    ("db", uuid!("d719b2cb-3d3a-4596-a3bc-dad00e67656f")),
    ("KEK", GLOBAL_VARIABLE),
    ("PK", GLOBAL_VARIABLE),
];
/// Non-volatile, visible before and after boot, and changed only by a dated signature.
pub const KEY_VARIABLE_ATTRIBUTES: u32 = 0x27;

/// Where the installer puts the image. An installed node ignores this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
#[serde(default)]
pub struct InstallConfig {
    /// The disk to install on. Without it: the only blank fixed disk.
    pub disk: Selector,
    /// Take the disk even if it holds data, unless that is an installation of this image. `disk` must give a
    /// serial or a WWN.
    pub wipe: bool,
    /// Replace what the disk holds, an installation and its state too, once. `disk` must give a serial or a
    /// WWN. `true` is 1; to reinstall again, give a higher number.
    pub reinstall: Reinstall,
    /// Install on two disks, of which either boots alone. Unless `disk` gives a serial or a WWN, or `second_disk` is
    /// set, `disk` must match both.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub mirror: bool,
    /// The mirror's other disk. `wipe` and `reinstall` apply to it too if it gives a serial or a WWN.
    #[serde(skip_serializing_if = "Selector::is_empty")]
    pub second_disk: Selector,
}

/// A count, so that a stick that is left in, or a server that is left running, reinstalls only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "reinstall must be true, false or a whole number")]
pub enum Reinstall {
    Flag(bool),
    Count(u32),
}

impl Default for Reinstall {
    fn default() -> Self {
        Self::Flag(false)
    }
}

impl Reinstall {
    pub fn count(self) -> u32 {
        match self {
            Self::Flag(flag) => flag.into(),
            Self::Count(count) => count,
        }
    }
}

impl InstallConfig {
    pub fn check(&self) -> Result<(), ConfigError> {
        self.disk.check().map_err(|problem| ConfigError::new("install.disk", problem))?;
        self.second_disk.check().map_err(|problem| ConfigError::new("install.second_disk", problem))?;
        if !self.second_disk.is_empty() && !self.mirror {
            return Err(ConfigError::new(
                "install.second_disk",
                "this is for a mirror; set install.mirror = true",
            ));
        }
        if self.second_disk.is_unique() && self.second_disk == self.disk {
            return Err(ConfigError::new(
                "install.second_disk",
                "this is install.disk again; name the other disk",
            ));
        }
        for (key, is_set) in [("install.wipe", self.wipe), ("install.reinstall", self.reinstall.count() > 0)]
        {
            if is_set && !self.disk.is_unique() {
                let problem =
                    "this destroys data, so it must name one disk; give install.disk a serial or a wwn";
                return Err(ConfigError::new(key, problem));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub format: u32,
    /// The highest [`InstallConfig::reinstall`] that has been obeyed on this disk.
    pub reinstall: u32,
}
