//! The flags that override list prices.

use feedfs_core::prices::Prices;
use feedfs_store::{Scheme, Source};

#[derive(clap::Args)]
#[command(next_help_heading = "Prices, in US dollars [default: the cloud's list prices of 2026]")]
pub struct PriceOptions {
    /// Of 1,000 reads
    #[arg(long, value_name = "USD")]
    read_price: Option<f64>,
    /// Of 1,000 writes or lists
    #[arg(long, value_name = "USD")]
    write_price: Option<f64>,
}

impl PriceOptions {
    pub fn of(&self, source: &str) -> Prices {
        let list = Prices::list(source.parse().map_or(Scheme::File, |source: Source| source.scheme));
        Prices {
            thousand_reads: self.read_price.unwrap_or(list.thousand_reads),
            thousand_writes: self.write_price.unwrap_or(list.thousand_writes),
            ..list
        }
    }
}
