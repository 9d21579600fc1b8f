//! The node config: what one machine is to do with an image.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::install::InstallConfig;
use crate::network::{NetworkConfig, TimeConfig};
use crate::storage::{DataDisk, StorageConfig};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "authoring", derive(schemars::JsonSchema), serde(deny_unknown_fields))]
#[serde(default)]
pub struct NodeConfig {
    pub hostname: Option<String>,
    pub roles: Vec<String>,
    pub network: NetworkConfig,
    pub time: TimeConfig,
    pub sysctls: BTreeMap<String, String>,
    pub storage: StorageConfig,
    pub disks: Vec<DataDisk>,
    pub install: InstallConfig,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConfigStatus {}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ConfigRequest {}
