//! The fields that feedfs uses of CSI's messages and of kubelet's plugin registration.
//! https://github.com/container-storage-interface/spec/blob/master/spec.md

use std::collections::BTreeMap;

use prost::Message;

/// Stands for any message whose fields do not matter.
#[derive(Clone, Message)]
pub struct Empty {}

#[derive(Clone, Message)]
pub struct Registration {
    #[prost(string, tag = 1)]
    pub kind: String,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(string, tag = 3)]
    pub endpoint: String,
    #[prost(string, repeated, tag = 4)]
    pub supported_versions: Vec<String>,
}

#[derive(Clone, Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = 1)]
    pub registered: bool,
    #[prost(string, tag = 2)]
    pub error: String,
}

#[derive(Clone, Message)]
pub struct PluginInfo {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub version: String,
}

#[derive(Clone, Message)]
pub struct NodeInfo {
    #[prost(string, tag = 1)]
    pub node: String,
}

#[derive(Clone, Message)]
pub struct Capabilities {
    #[prost(message, repeated, tag = 1)]
    pub list: Vec<Capability>,
}

#[derive(Clone, Message)]
pub struct Capability {
    #[prost(message, optional, tag = 1)]
    pub rpc: Option<Choice>,
}

/// A message that only wraps an enum.
#[derive(Clone, Message)]
pub struct Choice {
    #[prost(int32, tag = 1)]
    pub value: i32,
}

pub const GET_VOLUME_STATS: i32 = 2;
pub const VOLUME_CONDITION: i32 = 4;
pub const READER_ONLY_MODES: [i32; 2] = [2, 3];
pub const BYTES: i32 = 1;

/// It is never printed, because of its secrets and the tokens among its attributes.
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct Publish {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 4)]
    pub target_path: String,
    #[prost(message, optional, tag = 5)]
    pub capability: Option<VolumeCapability>,
    #[prost(bool, tag = 6)]
    pub read_only: bool,
    #[prost(btree_map = "string, string", tag = 7)]
    pub secrets: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = 8)]
    pub attributes: BTreeMap<String, String>,
}

#[derive(Clone, Message)]
pub struct VolumeCapability {
    /// None for a block device.
    #[prost(message, optional, tag = 2)]
    pub mount: Option<MountVolume>,
    #[prost(message, optional, tag = 3)]
    pub access_mode: Option<Choice>,
}

#[derive(Clone, Message)]
pub struct MountVolume {
    #[prost(string, repeated, tag = 2)]
    pub flags: Vec<String>,
}

/// A request to unpublish a volume, or for its statistics.
#[derive(Clone, Message)]
pub struct Published {
    #[prost(string, tag = 2)]
    pub path: String,
}

#[derive(Clone, Message)]
pub struct Statistics {
    #[prost(message, repeated, tag = 1)]
    pub usage: Vec<Usage>,
    #[prost(message, optional, tag = 2)]
    pub condition: Option<Condition>,
}

#[derive(Clone, Message)]
pub struct Usage {
    #[prost(int64, tag = 1)]
    pub available: i64,
    #[prost(int64, tag = 2)]
    pub total: i64,
    #[prost(int64, tag = 3)]
    pub used: i64,
    #[prost(int32, tag = 4)]
    pub unit: i32,
}

#[derive(Clone, Message)]
pub struct Condition {
    #[prost(bool, tag = 1)]
    pub abnormal: bool,
    #[prost(string, tag = 2)]
    pub message: String,
}
