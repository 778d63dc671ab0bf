//! The Kubernetes CSI driver, as two processes on each node.
//!
//! The plugin talks to kubelet and checks what pods ask for. The mounter holds the mounts. It runs in a pod of its own,
//! so the plugin can be restarted or upgraded while they are in use.

mod identity;
mod messages;
mod mounter;
mod orders;
mod plugin;
mod volume;

use std::path::PathBuf;

use tracing::level_filters::LevelFilter;

pub const DRIVER: &str = "csi.feedfs";

#[derive(clap::Args)]
pub struct Csi {
    /// Be the process that holds the node's mounts, instead of the one that talks to kubelet
    #[arg(long)]
    mounter: bool,
    /// Where kubelet keeps its state
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// The name of this node
    #[arg(long, value_name = "NAME", env = "NODE_NAME", required_unless_present = "mounter")]
    node: Option<String>,
    #[command(flatten)]
    policy: volume::Policy,
    #[command(flatten)]
    storage: mounter::Storage,
}

impl Csi {
    pub fn run(self) -> anyhow::Result<()> {
        crate::logging::to_terminal(LevelFilter::INFO);
        let orders = self.kubelet_dir.join(format!("plugins/{DRIVER}/mounter.sock"));
        // kubelet sends this path, percent-encoded, as its requests' authority. That is valid only before an "@".
        let registration = self.kubelet_dir.join(format!("plugins_registry/{DRIVER}@node.sock"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            match self.node.filter(|_| !self.mounter) {
                Some(node) => plugin::Plugin { node, socket: registration, orders, policy: self.policy }.serve().await,
                None => mounter::serve(self.storage, &orders).await,
            }
        })
    }
}
