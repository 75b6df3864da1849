import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.ConsumerBuilder;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Reader;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.SubscriptionType;
import org.apache.pulsar.client.impl.ControlledClusterFailover;

/** Clients that run on, untouched, while their namespace is moved. */
class Failover extends Checks {
    public void westToEastOverBinary() throws Exception {
        thereAndBack("WEST_PULSAR", "west", "east");
    }

    public void westToEastOverHttp() throws Exception {
        thereAndBack("WEST_HTTP", "west", "east");
    }

    public void eastToWestOverBinary() throws Exception {
        thereAndBack("EAST_PULSAR", "east", "west");
    }

    public void eastToWestOverHttp() throws Exception {
        thereAndBack("EAST_HTTP", "east", "west");
    }

    public void throughAFront() throws Exception {
        thereAndBack("FRONT_PULSAR", "west", "east");
    }

    /** The client polls east for the service URL of the clients of west. */
    public void controlledClusterFailover() throws Exception {
        makeNamespace();
        var provider = (ControlledClusterFailover) ControlledClusterFailover.builder()
                .defaultServiceUrl(given("WEST_PULSAR"))
                .urlProvider(given("EAST_HTTP") + "/geminga/v1/failover/public/" + name + "/serviceUrl?region=west")
                .checkInterval(100, MILLISECONDS)
                .build();
        Traffic traffic = new Traffic(keep(PulsarClient.builder().serviceUrlProvider(provider).build()), "t");
        traffic.awaitServedIn("west");
        traffic.runDuring(geminga("failover", "public/" + name, "--from", "west", "--to", "east", "--url", given("WEST_HTTP")));
        eventually("the service URL is east's", () -> provider.getCurrentPulsarServiceUrl().equals(given("EAST_PULSAR")));
        traffic.awaitServedIn("east");
        traffic.runDuring(geminga("failover", "public/" + name, "--undo", "--url", given("WEST_HTTP")));
        eventually("the service URL is west's", () -> provider.getCurrentPulsarServiceUrl().equals(given("WEST_PULSAR")));
        traffic.awaitServedIn("west");
        traffic.awaitStoredOnceIn("WEST", "EAST");
    }

    private void thereAndBack(String url, String from, String to) throws Exception {
        makeNamespace();
        Traffic traffic = new Traffic(url, "t");
        traffic.awaitServedIn(from);
        traffic.runDuring(geminga("failover", "public/" + name, "--from", from, "--to", to, "--url", given("WEST_HTTP")));
        traffic.awaitServedIn(to);
        traffic.runDuring(geminga("failover", "public/" + name, "--from", from, "--to", to, "--undo", "--url", given("WEST_HTTP")));
        traffic.awaitServedIn(from);
        traffic.awaitHeard();
        same(traffic.read, numbers(0, traffic.receipts.size()));
        traffic.awaitStoredOnceIn("WEST", "EAST");
    }

    /** It kills the region west, so it is run after all others. */
    public void lostRegion() throws Exception {
        makeNamespace();
        List<Traffic> all = List.of(new Traffic("FRONT_PULSAR", "binary"), new Traffic("FRONT_HTTP", "http"));
        call("WEST_HTTP", "POST", "/admin/v2/namespaces/public/" + name + "/remoteAcks", "1");
        for (Traffic traffic : all) {
            traffic.awaitServedIn("west");
        }
        same(geminga("fault", "--dir", given("DEPLOYMENT"), "kill", "west").waitFor(), 0);
        call("EAST_HTTP", "DELETE", "/admin/v2/namespaces/public/" + name + "/remoteAcks", "");
        all.get(0).runDuring(geminga("failover", "public/" + name, "--from", "west", "--to", "east", "--force", "--url", given("EAST_HTTP")));
        Files.writeString(Path.of(given("FRONT_SWITCH")), "");
        for (Traffic traffic : all) {
            traffic.awaitServedIn("east");
            traffic.awaitHeard();
        }

        // The front keeps the connections that it has led to east.
        same(geminga("fault", "--dir", given("DEPLOYMENT"), "start", "west").waitFor(), 0);
        Files.delete(Path.of(given("FRONT_SWITCH")));
        eventually("the move is undone", () -> geminga("failover", "public/" + name, "--from", "west", "--undo", "--url", given("EAST_HTTP")).waitFor() == 0);
        for (Traffic traffic : all) {
            traffic.awaitServedIn("west");
        }
    }

    /** Nobody runs a command or changes a service URL. It has a deployment of its own. */
    public void lostHome() throws Exception {
        String path = "/admin/v2/namespaces/public/" + name;
        call("HOME_HTTP", "PUT", path, """
                {"replication_clusters": ["home", "standby", "third"], "deduplicationEnabled": true,
                 "retention_policies": {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}}""");
        call("HOME_HTTP", "POST", path + "/remoteAcks", "1");
        call("HOME_HTTP", "POST", path + "/autoFailover", """
                {"regions": ["home", "standby"], "afterSeconds": 3}""");
        List<Traffic> all = List.of(new Traffic("ALL_PULSAR", "binary"), new Traffic("ALL_HTTP", "http"));
        for (Traffic traffic : all) {
            traffic.awaitServedIn("home");
        }
        all.get(0).runDuring(geminga("fault", "--dir", given("THREE_REGIONS"), "kill", "home"));
        for (Traffic traffic : all) {
            traffic.awaitServedIn("standby");
        }
        all.get(1).runDuring(geminga("fault", "--dir", given("THREE_REGIONS"), "start", "home"));
        for (Traffic traffic : all) {
            traffic.awaitServedIn("standby");
        }
        // Only without the policy can each region's own copy be read.
        call("STANDBY_HTTP", "DELETE", path + "/autoFailover", "");
        for (Traffic traffic : all) {
            traffic.awaitStoredOnceIn("HOME", "STANDBY", "THIRD");
        }
    }

    void makeNamespace() throws Exception {
        String path = "/admin/v2/namespaces/public/" + name;
        call("WEST_HTTP", "PUT", path, """
                {"replication_clusters": ["west", "east"], "deduplicationEnabled": true,
                 "retention_policies": {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}}""");
        eventually("east has the namespace", () -> request("EAST_HTTP", "GET", path, "").statusCode() == 200);
    }

    static Process geminga(String... words) throws Exception {
        List<String> command = new ArrayList<>(List.of(given("GEMINGA")));
        command.addAll(List.of(words));
        return new ProcessBuilder(command).inheritIO().start();
    }

    /** A producer, a reader, and a consumer for each way in which the client decides that it has seen a message before. */
    final class Traffic {
        final List<CompletableFuture<MessageId>> receipts = new ArrayList<>();
        final List<String> read = new CopyOnWriteArrayList<>();
        private final List<Set<String>> heard = new ArrayList<>();
        final String topic;
        private final PulsarClient client;
        private final Producer<String> producer;

        Traffic(String url, String local) throws Exception {
            this(connect(url), local);
        }

        Traffic(PulsarClient client, String local) throws Exception {
            this.client = client;
            topic = "persistent://public/" + name + "/" + local;
            producer = client.newProducer(Schema.STRING).topic(topic).sendTimeout(0, SECONDS).batchingMaxPublishDelay(20, MILLISECONDS).create();
            listen(consumer(client, Schema.STRING).subscriptionName("cumulative"), true);
            listen(consumer(client, Schema.STRING).subscriptionName("shared").subscriptionType(SubscriptionType.Shared), false);
            Consumer<String> seeker = listen(consumer(client, Schema.STRING).subscriptionName("seeker").subscriptionType(SubscriptionType.Failover), true);
            client.newReader(Schema.STRING).topic(topic).startMessageId(MessageId.earliest)
                    .readerListener((reader, message) -> read.add(message.getValue())).create();
            sendSome();
            awaitHeard();
            seeker.seek(receipts.get(2).get());
        }

        private Consumer<String> listen(ConsumerBuilder<String> builder, boolean cumulative) throws Exception {
            Set<String> values = ConcurrentHashMap.newKeySet();
            heard.add(values);
            return builder.topic(topic).replicateSubscriptionState(true).messageListener((consumer, message) -> {
                values.add(message.getValue());
                if (cumulative) {
                    consumer.acknowledgeCumulativeAsync(message);
                } else {
                    consumer.acknowledgeAsync(message);
                }
            }).subscribe();
        }

        private void sendSome() {
            numbers(receipts.size(), receipts.size() + 5).forEach(value -> receipts.add(producer.sendAsync(value)));
        }

        void runDuring(Process command) throws Exception {
            do {
                sendSome();
            } while (!command.waitFor(20, MILLISECONDS));
            same(command.exitValue(), 0);
        }

        void awaitHeard() throws Exception {
            CompletableFuture.allOf(receipts.toArray(CompletableFuture<?>[]::new)).get(PATIENCE, SECONDS);
            for (int i = 0; i < heard.size(); i++) {
                Set<String> values = heard.get(i);
                eventually("consumer " + i + " has all " + receipts.size() + " messages", () -> values.size() == receipts.size());
            }
            eventually("the reader has all " + receipts.size() + " messages", () -> Set.copyOf(read).size() == receipts.size());
        }

        /** Sees new messages arrive, with all the clients in one region, and reads on there from an id of the first region. */
        void awaitServedIn(String region) throws Exception {
            sendSome();
            awaitHeard();
            String path = "/admin/v2/" + topic.replace("://", "/") + "/stats";
            eventually("the clients are in " + region, () -> {
                String stats = request(region.toUpperCase() + "_HTTP", "GET", path, "").body();
                return stats.contains(producer.getProducerName()) && stats.split("\"consumerName\"").length == heard.size() + 2;
            });
            MessageId saved = MessageId.fromByteArray(receipts.get(2).get().toByteArray());
            try (Reader<String> reader = client.newReader(Schema.STRING).topic(topic).startMessageId(saved).create()) {
                same(rest(reader), numbers(3, receipts.size()));
                reader.seek(receipts.get(1).get());
                same(rest(reader), numbers(2, receipts.size()));
            }
        }

        void awaitStoredOnceIn(String... regions) throws Exception {
            for (String region : regions) {
                String lookup = "/lookup/v2/topic/" + topic.replace("://", "/"), own = '"' + given(region + "_PULSAR") + '"';
                eventually(region + " serves its own copy", () -> request(region + "_HTTP", "GET", lookup, "").body().contains(own));
                PulsarClient client = connect(region + "_PULSAR");
                eventually(region + " has every message", () -> stored(client).size() >= receipts.size());
                same(stored(client), numbers(0, receipts.size()));
            }
        }

        private List<String> stored(PulsarClient client) throws Exception {
            try (var reader = client.newReader(Schema.STRING).topic(topic).startMessageId(MessageId.earliest).create()) {
                return rest(reader);
            }
        }
    }
}
