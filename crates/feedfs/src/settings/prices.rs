//! The flags that override list prices.

use feedfs_core::prices::Prices;
use feedfs_store::Scheme;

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
    pub fn of(&self, scheme: Scheme) -> Prices {
        let list = Prices::list(scheme);
        Prices {
            thousand_reads: self.read_price.unwrap_or(list.thousand_reads),
            thousand_writes: self.write_price.unwrap_or(list.thousand_writes),
            ..list
        }
    }
}
