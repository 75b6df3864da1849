import static java.util.concurrent.TimeUnit.SECONDS;

import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.TreeSet;
import org.apache.pulsar.client.api.v5.Checkpoint;
import org.apache.pulsar.client.api.v5.CheckpointConsumer;
import org.apache.pulsar.client.api.v5.Message;
import org.apache.pulsar.client.api.v5.Producer;
import org.apache.pulsar.client.api.v5.PulsarClient;
import org.apache.pulsar.client.api.v5.PulsarClientBuilder;
import org.apache.pulsar.client.api.v5.QueueConsumer;
import org.apache.pulsar.client.api.v5.QueueConsumerBuilder;
import org.apache.pulsar.client.api.v5.StreamConsumer;
import org.apache.pulsar.client.api.v5.auth.AuthenticationFactory;
import org.apache.pulsar.client.api.v5.config.BackoffPolicy;
import org.apache.pulsar.client.api.v5.config.DeadLetterPolicy;
import org.apache.pulsar.client.api.v5.config.SubscriptionInitialPosition;
import org.apache.pulsar.client.api.v5.config.TransactionPolicy;
import org.apache.pulsar.client.api.v5.schema.Schema;
import org.apache.pulsar.tls.TlsPolicy;

/** Pulsar 5's v5 API, over ordinary topics. */
final class V5 extends Checks {
    private static final Duration WAIT = Duration.ofSeconds(PATIENCE), GLANCE = Duration.ofMillis(20);

    public void queuesTakeWhatEitherApiSends() throws Exception {
        PulsarClient client = v5("WEST_PULSAR");
        QueueConsumer<String> queue = keep(queue(client, scalable()).subscribe());
        var ordinary = keep(consumer().subscriptionName("ordinary").subscribe());
        publish(client, topic(), numbers(0, 5));
        send(keep(producer().create()), numbers(5, 10));
        for (String value : numbers(0, 10)) {
            Message<String> message = got(queue.receive(WAIT));
            same(message.value(), value);
            queue.acknowledge(message.id());
        }
        expect(ordinary, numbers(0, 10));
        eventually("the acks are in", () -> stats("/stats").contains("\"msgBacklog\":0"));
    }

    public void keysGoToThePartitionsThatTheOlderApiPicks() throws Exception {
        partition(5);
        var consumer = keep(consumer().subscribe());
        var older = keep(producer().hashingScheme(org.apache.pulsar.client.api.HashingScheme.Murmur3_32Hash).create());
        publish(v5("WEST_PULSAR"), scalable(), numbers(0, 20));
        for (String key : numbers(0, 20)) {
            older.newMessage().key(key).value(key).send();
        }
        Map<String, String> partitions = new HashMap<>();
        for (int i = 0; i < 40; i++) {
            var message = next(consumer);
            same(partitions.computeIfAbsent(message.getKey(), key -> message.getTopicName()), message.getTopicName());
        }
        same(Set.copyOf(partitions.values()).size(), 5);
    }

    public void aStreamResumesAfterItsLastAck() throws Exception {
        PulsarClient client = v5("WEST_PULSAR");
        try (StreamConsumer<String> stream = stream(client, scalable(), "a")) {
            publish(client, scalable(), numbers(0, 10));
            for (String value : numbers(0, 6)) {
                Message<String> message = got(stream.receive(WAIT));
                same(message.value(), value);
                stream.acknowledgeCumulative(message.id());
            }
            eventually("the acks are in", () -> stats("/stats").contains("\"msgBacklog\":4"));
        }
        same(got(keep(stream(client, scalable(), "b")).receive(WAIT)).value(), "00006");
    }

    public void streamsSharePartitionsAndTakeThemBack() throws Exception {
        partition(4);
        PulsarClient client = v5("WEST_PULSAR");
        StreamConsumer<String> a = keep(stream(client, scalable(), "a"));
        try (StreamConsumer<String> b = stream(v5("WEST_PULSAR"), scalable(), "b")) {
            awaitConsumers("a-seg-0", "b-seg-1", "a-seg-2", "b-seg-3");
            publish(client, scalable(), numbers(0, 40));
            List<List<String>> shares = drain(40, List.of(a, b));
            holds(!shares.get(0).isEmpty() && !shares.get(1).isEmpty(), "one has it all: " + shares);
            same(shares.stream().flatMap(List::stream).sorted().toList(), numbers(0, 40));
            eventually("the acks are in", () -> !stats("/partitioned-stats").matches("(?s).*\"msgBacklog\":[1-9].*"));
        }
        publish(client, scalable(), numbers(40, 80));
        same(drain(40, List.of(a)).get(0).stream().sorted().toList(), numbers(40, 80));
    }

    public void everyKindFollowsNewPartitions() throws Exception {
        partition(2);
        PulsarClient client = v5("WEST_PULSAR");
        StreamConsumer<String> stream = keep(stream(client, scalable(), "a"));
        QueueConsumer<String> queue = keep(queue(client, scalable()).subscriptionName("q").subscribe());
        Producer<String> producer = keep(client.newProducer(Schema.string()).topic(scalable()).create());
        call("WEST_HTTP", "POST", path() + "/partitions", "3");
        Set<String> seen = new TreeSet<>();
        eventually("both have had a message of the new partition", () -> {
            producer.newMessage().value("m").send();
            Message<String> streamed = got(stream.receive(WAIT)), queued = got(queue.receive(WAIT));
            seen.addAll(List.of("stream " + streamed.topic(), "queue " + queued.topic()));
            return seen.stream().filter(from -> from.endsWith("-partition-2")).count() == 2;
        });
    }

    public void aCheckpointSaysWhereToGoOn() throws Exception {
        partition(3);
        PulsarClient client = v5("WEST_PULSAR");
        publish(client, scalable(), numbers(0, 30));
        List<String> values = new ArrayList<>();
        Checkpoint from = Checkpoint.earliest();
        for (int round = 0; round < 3; round++) {
            try (CheckpointConsumer<String> consumer = client.newCheckpointConsumer(Schema.string()).topic(scalable()).startPosition(from).create()) {
                for (int i = 0; i < 10; i++) {
                    values.add(got(consumer.receive(WAIT)).value());
                }
                from = Checkpoint.fromByteArray(consumer.checkpoint().toByteArray());
            }
        }
        same(values.stream().sorted().toList(), numbers(0, 30));
    }

    public void aCheckpointGroupSharesPartitions() throws Exception {
        partition(2);
        PulsarClient client = v5("WEST_PULSAR");
        List<CheckpointConsumer<String>> group = new ArrayList<>();
        for (String member : List.of("a", "b")) {
            group.add(keep(client.newCheckpointConsumer(Schema.string()).topic(scalable()).consumerGroup("g").consumerName(member)
                    .startPosition(Checkpoint.earliest()).create()));
        }
        awaitConsumers("a-seg-0", "b-seg-1");
        eventually("the first has let go", () -> !stats("/partitioned-stats").contains("a-seg-1"));
        publish(client, scalable(), numbers(0, 20));
        for (int i = 0; i < 2; i++) {
            same(got(group.get(i).receive(WAIT)).topic(), topic() + "-partition-" + i);
        }
    }

    public void deadLettersGoToTheDefaultTopic() throws Exception {
        PulsarClient client = v5("WEST_PULSAR");
        QueueConsumer<String> queue = keep(queue(client, scalable()).negativeAckRedeliveryBackoff(BackoffPolicy.exponential(GLANCE, GLANCE.multipliedBy(2)))
                .deadLetterPolicy(DeadLetterPolicy.builder().maxRedeliverCount(1).build()).subscribe());
        QueueConsumer<String> dead = keep(queue(client, scalable() + "-DLQ").subscribe());
        publish(client, scalable(), List.of("poison"));
        List<String> letters = new ArrayList<>();
        eventually("the message is given up", () -> {
            Message<String> message = queue.receive(GLANCE), letter = dead.receive(GLANCE);
            if (message != null) {
                queue.negativeAcknowledge(message.id());
            }
            return letter != null && letters.add(letter.value());
        });
        same(letters, List.of("poison"));
    }

    public void messagesReachAnotherRegion() throws Exception {
        StreamConsumer<String> east = keep(stream(v5("EAST_PULSAR"), "topic://public/global/" + name, "a"));
        publish(v5("WEST_PULSAR"), replicatedTopic(), numbers(0, 10));
        same(drain(10, List.of(east)).get(0), numbers(0, 10));
    }

    public void aGroupFollowsItsNamespace() throws Exception {
        String namespace = "public/" + name, topic = "topic://" + namespace + "/t";
        call("WEST_HTTP", "PUT", "/admin/v2/namespaces/" + namespace, "{\"replication_clusters\": [\"west\", \"east\"]}");
        call("WEST_HTTP", "PUT", "/admin/v2/persistent/" + namespace + "/t/partitions", "2");
        StreamConsumer<String> a = keep(stream(v5("WEST_PULSAR"), topic, "a"));
        eventually("the namespace has moved", () -> request("WEST_HTTP", "POST", "/geminga/v1/failover/" + namespace,
                "{\"from\": \"west\", \"to\": \"east\", \"skipChecks\": true}").body().contains("\"stage\":\"done\""));
        StreamConsumer<String> b = keep(stream(v5("WEST_PULSAR"), topic, "b")); // it is sent on to east
        eventually("each has a partition in the new home", () -> {
            String stats = request("EAST_HTTP", "GET", "/admin/v2/persistent/" + namespace + "/t/partitioned-stats", "").body();
            return stats.contains("a-seg-0") && stats.contains("b-seg-1");
        });
        publish(v5("WEST_PULSAR"), topic, numbers(0, 20));
        same(drain(20, List.of(a, b)).stream().flatMap(List::stream).sorted().toList(), numbers(0, 20));
    }

    public void permissionsHoldOverTls() throws Exception {
        PulsarClient clerk = secured("TOKEN"), stranger = secured("STRANGERS_TOKEN");
        StreamConsumer<String> stream = keep(stream(clerk, scalable(), "a"));
        publish(clerk, scalable(), numbers(0, 3));
        same(drain(3, List.of(stream)).get(0), numbers(0, 3));
        refusedFor("stranger", () -> publish(stranger, scalable(), numbers(0, 1)));
        refusedFor("stranger", () -> stream(stranger, scalable(), "b"));
    }

    public void whatIsNotServedIsRefusedByName() throws Exception {
        PulsarClient client = v5("WEST_PULSAR");
        refusedFor("WATCH_SCALABLE_TOPICS", () -> client.newQueueConsumer(Schema.string()).namespace("public/default").subscriptionName("s").subscribe());
        refusedFor("whole topics", () -> publish(client, topic() + "-partition-0", numbers(0, 1)));
        refusedFor("does not support scalable-topics transactions", // the client sees that for itself
                () -> keep(builder("WEST_PULSAR").transactionPolicy(TransactionPolicy.builder().timeout(WAIT).build()).build()).newTransaction());
    }

    private static PulsarClientBuilder builder(String setting) {
        return PulsarClient.builder().serviceUrl(given(setting)).operationTimeout(WAIT);
    }

    private PulsarClient v5(String setting) throws Exception {
        return keep(builder(setting).build());
    }

    private PulsarClient secured(String token) throws Exception {
        return keep(builder("SECURED_PULSAR").tlsPolicy(TlsPolicy.builder().trustCertsFilePath(given("CA")).build())
                .authentication(AuthenticationFactory.token(Files.readString(Path.of(given(token))))).build());
    }

    private String scalable() {
        return "topic://public/default/" + name;
    }

    private String path() {
        return "/admin/v2/persistent/public/default/" + name;
    }

    private void partition(int count) throws Exception {
        call("WEST_HTTP", "PUT", path() + "/partitions", String.valueOf(count));
    }

    private String stats(String route) throws Exception {
        return request("WEST_HTTP", "GET", path() + route, "").body();
    }

    private void awaitConsumers(String... names) throws Exception {
        eventually("the consumers are " + List.of(names), () -> List.of(names).stream().allMatch(stats("/partitioned-stats")::contains));
    }

    /** Gives each message its value as its key. */
    private static void publish(PulsarClient client, String topic, List<String> values) throws Exception {
        try (Producer<String> producer = client.newProducer(Schema.string()).topic(topic).createAsync().get(PATIENCE, SECONDS)) {
            for (String value : values) {
                producer.newMessage().key(value).value(value).send();
            }
        }
    }

    private static QueueConsumerBuilder<String> queue(PulsarClient client, String topic) {
        return client.newQueueConsumer(Schema.string()).topic(topic).subscriptionName("s").subscriptionInitialPosition(SubscriptionInitialPosition.EARLIEST);
    }

    private static StreamConsumer<String> stream(PulsarClient client, String topic, String member) throws Exception {
        return client.newStreamConsumer(Schema.string()).topic(topic).subscriptionName("s").consumerName(member)
                .subscriptionInitialPosition(SubscriptionInitialPosition.EARLIEST).subscribeAsync().get(PATIENCE, SECONDS);
    }

    /** Receives and acks so many messages in all, and returns what each consumer had. */
    private static List<List<String>> drain(int count, List<StreamConsumer<String>> group) throws Exception {
        List<List<String>> shares = group.stream().<List<String>>map(member -> new ArrayList<>()).toList();
        eventually(count + " messages have come", () -> {
            for (int i = 0; i < group.size(); i++) {
                for (Message<String> message; (message = group.get(i).receive(GLANCE)) != null; ) {
                    shares.get(i).add(message.value());
                    group.get(i).acknowledgeCumulative(message.id());
                }
            }
            return shares.stream().mapToInt(List::size).sum() >= count;
        });
        return shares;
    }

    private static <T> Message<T> got(Message<T> message) {
        return Objects.requireNonNull(message, "no message came");
    }

    private static void refusedFor(String words, Action action) throws Exception {
        try {
            action.run();
        } catch (Exception e) {
            if (e.toString().contains(words)) {
                return;
            }
            throw e;
        }
        throw new AssertionError("it was not refused with " + words);
    }
}
