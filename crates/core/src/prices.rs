//! What a bucket's owner pays, in US dollars.

use feedfs_store::Scheme;
use serde::{Deserialize, Serialize};

/// The year of the list prices below.
pub const AS_OF: u32 = 2026;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Prices {
    pub thousand_reads: f64,
    /// Listing costs the same.
    pub thousand_writes: f64,
    /// Out of the cloud. Within a region it is free.
    pub egress_gb: f64,
    /// The cheapest tier of a managed Lustre.
    pub lustre_gb_month: f64,
}

impl Prices {
    /// Each cloud's list prices for its standard class.
    pub fn list(scheme: Scheme) -> Self {
        let cloud = Self { thousand_reads: 0.0004, thousand_writes: 0.005, egress_gb: 0.09, lustre_gb_month: 0.145 };
        match scheme {
            Scheme::S3 => cloud,
            Scheme::Gcs => Self { egress_gb: 0.12, ..cloud },
            Scheme::Azure => Self { egress_gb: 0.087, ..cloud },
            Scheme::File | Scheme::Hub => Self { lustre_gb_month: cloud.lustre_gb_month, ..Self::default() },
        }
    }

    pub fn of_requests(&self, reads: u64, writes: u64) -> f64 {
        (reads as f64 * self.thousand_reads + writes as f64 * self.thousand_writes) / 1000.0
    }
}
