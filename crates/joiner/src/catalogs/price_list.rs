//! `joiner catalog`: writes a catalogue with a region's real on-demand prices, from the price list that AWS publishes for
//! anyone to read.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;
use csv::StringRecord;
use encoding_rs_io::DecodeReaderBytes;

use super::regions;
use crate::output::{self, Busy};

/// A region's list is several hundred MiB.
const TIMEOUT: Duration = Duration::from_mins(30);
const MAX_GIB: u64 = 8;
/// The header is the sixth row.
const MAX_PREAMBLE_ROWS: usize = 10;
/// The row of a type's usual price has these values, without which another row could pass for it.
const USUAL: [(&str, &str); 7] = [
    ("TermType", "OnDemand"),
    ("Unit", "Hrs"),
    ("Currency", "USD"),
    ("Operating System", "Linux"),
    ("Pre Installed S/W", "NA"),
    ("Tenancy", "Shared"),
    ("CapacityStatus", "Used"),
];
/// It has these too, in a list that has their columns.
const USUAL_IF_LISTED: [(&str, &str); 2] = [("MarketOption", "OnDemand"), ("Location Type", "AWS Region")];

#[derive(Args)]
#[command(after_help = "Example:
  joiner catalog --region eu-west-1 > catalog.json
  joiner plan --catalog catalog.json manifests/")]
pub struct Arguments {
    #[arg(long)]
    region: String,
    /// The price list of EC2 in CSV, in place of the one that AWS serves for the region
    #[arg(long, value_name = "FILE|URL")]
    price_list: Option<String>,
}

struct PriceList {
    dated: String,
    prices: BTreeMap<String, f64>,
}

fn read(input: impl Read, region: &str) -> anyhow::Result<PriceList> {
    let mut rows =
        csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(DecodeReaderBytes::new(input));
    let mut row = StringRecord::new();
    let mut dated = None;
    for _ in 0..MAX_PREAMBLE_ROWS {
        match (rows.read_record(&mut row)?, row.get(0)) {
            (true, Some("Publication Date")) => dated = row.get(1).and_then(|time| time.get(..10)).map(str::to_owned),
            (true, Some("SKU")) | (false, _) => break,
            _ => {}
        }
    }
    let column = |name: &str| row.iter().position(|own| own == name);
    let (Some(dated), Some(instance_type), Some(price)) = (dated, column("Instance Type"), column("PricePerUnit"))
    else {
        bail!(
            "this is no price list of EC2 in CSV; it lacks a Publication Date, or the column Instance Type or PricePerUnit"
        );
    };
    if let Some((name, _)) = USUAL.iter().find(|(name, _)| column(name).is_none()) {
        bail!("it lacks the column {name}; use the list as AWS serves it");
    }
    let tests = USUAL.into_iter().chain(USUAL_IF_LISTED).chain([("Region Code", region)]);
    let tests: Vec<(usize, &str)> = tests.filter_map(|(name, wanted)| Some((column(name)?, wanted))).collect();
    let mut prices = BTreeMap::new();
    while rows.read_record(&mut row)? {
        let is_usual = tests.iter().all(|(index, wanted)| row.get(*index) == Some(wanted));
        let amount =
            row.get(price).and_then(|text| text.parse::<f64>().ok()).filter(|amount| (1e-6..1e6).contains(amount));
        if let (true, Some(name), Some(amount)) = (is_usual, row.get(instance_type), amount) {
            prices.insert(name.to_owned(), amount);
        }
    }
    Ok(PriceList { dated, prices })
}

pub fn run(Arguments { region: name, price_list }: &Arguments) -> anyhow::Result<()> {
    let mut region = regions::built_in(name)?;
    let public = format!("https://pricing.us-east-1.amazonaws.com/offers/v1.0/aws/AmazonEC2/current/{name}/index.csv");
    let location = price_list.as_ref().unwrap_or(&public);
    let busy = Busy::with("reading the price list");
    let mut input =
        joiner_runtime::feed::open(location, TIMEOUT).with_context(|| location.clone())?.take(MAX_GIB << 30);
    let list = read(&mut input, name).with_context(|| location.clone())?;
    drop(busy);
    ensure!(input.limit() > 0, "{location}: it is over {MAX_GIB} GiB; use the list of one region");
    for facts in &mut region.types {
        facts.price = list.prices.get(&facts.name).copied();
    }
    let priced = region.types.iter().filter(|facts| facts.price.is_some()).count();
    ensure!(priced > 0, "{location}: it has no on-demand Linux price for {name}; use that region's list");
    region.prices_dated = list.dated;
    output::note(&format!("priced {priced} of the {} types that are known in {name}", region.types.len()));
    output::print_data(&region.to_text())
}
