import static java.util.concurrent.TimeUnit.SECONDS;

import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.pulsar.client.api.DeadLetterPolicy;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.SubscriptionType;
import org.apache.pulsar.common.schema.SchemaType;
import org.springframework.boot.Banner;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.core.env.Environment;
import org.springframework.pulsar.annotation.PulsarListener;
import org.springframework.pulsar.annotation.PulsarReader;
import org.springframework.pulsar.core.PulsarTemplate;
import org.springframework.pulsar.core.PulsarTopic;
import org.springframework.pulsar.core.PulsarTopicBuilder;
import org.springframework.pulsar.listener.AckMode;
import org.springframework.pulsar.listener.Acknowledgement;
import org.springframework.pulsar.listener.DefaultPulsarConsumerErrorHandler;
import org.springframework.pulsar.listener.PulsarConsumerErrorHandler;
import org.springframework.pulsar.listener.PulsarDeadLetterPublishingRecoverer;
import org.springframework.util.backoff.FixedBackOff;

/** Spring Boot applications, which are given two service URLs and nothing else about the broker. */
public final class Spring extends Checks {
    /** What every application has. Its listeners put what they are given in heard. */
    @EnableAutoConfiguration
    public abstract static class Application {
        final BlockingQueue<Object> heard = new LinkedBlockingQueue<>();
    }

    private ConfigurableApplicationContext context;

    private void start(Class<? extends Application> application, String... properties) {
        synchronized (Spring.class) { // Spring Boot sets up the process's logging as it starts
            context = keep(new SpringApplicationBuilder(application).bannerMode(Banner.Mode.OFF).properties(properties).properties(
                    "topic=" + topic(), "spring.pulsar.client.service-url=" + given("STANDALONE_PULSAR"),
                    "spring.pulsar.admin.service-url=" + given("STANDALONE_HTTP"), "spring.pulsar.consumer.subscription.initial-position=earliest").run());
        }
    }

    @SuppressWarnings("unchecked")
    private <T> PulsarTemplate<T> template() {
        return context.getBean(PulsarTemplate.class);
    }

    private void send(List<String> values) {
        values.forEach(value -> template().send(topic(), value));
    }

    private List<Object> heard(int count) throws Exception {
        List<Object> heard = new ArrayList<>();
        while (heard.size() < count) {
            heard.add(Objects.requireNonNull(context.getBean(Application.class).heard.poll(PATIENCE, SECONDS), "nothing came after " + heard));
        }
        return heard;
    }

    private String admin(String path) throws Exception {
        return request("STANDALONE_HTTP", "GET", "/admin/v2/persistent/public/default/" + name + path, "").body().replaceAll("\\s", "");
    }

    private void awaitBacklog(int entries) throws Exception {
        eventually("the backlog is " + entries, () -> admin("/stats").contains("\"msgBacklog\":" + entries + ","));
    }

    public static class Listening extends Application {
        @PulsarListener(topics = "${topic}", subscriptionName = "s")
        void hear(String value) {
            heard.add(value);
        }
    }

    public void listenerResumesAfterARestart() throws Exception {
        start(Listening.class);
        send(numbers(0, 20));
        same(heard(20), numbers(0, 20));
        awaitBacklog(0);
        context.close();
        start(Listening.class);
        send(numbers(20, 25));
        same(heard(5), numbers(20, 25));
    }

    public record Order(long id, String item) {}

    /** Another team's class for the same messages. */
    public record OrderEvent(long id, String item) {}

    public static class Typed extends Application {
        @PulsarListener(topics = "${topic}", subscriptionName = "s", schemaType = SchemaType.JSON)
        void hear(OrderEvent order) {
            heard.add(order);
        }
    }

    public void producerAndListenerWithClassesOfDifferentNames() throws Exception {
        start(Typed.class);
        this.<Order>template().send(topic(), new Order(7, "shoe"), Schema.JSON(Order.class));
        same(heard(1), List.of(new OrderEvent(7, "shoe")));
    }

    public static class Provisioned extends Application {
        @Bean
        PulsarTopic declared(PulsarTopicBuilder builder, Environment environment) {
            return builder.name(environment.getProperty("topic")).numberOfPartitions(environment.getRequiredProperty("partitions", Integer.class)).build();
        }

        @PulsarListener(topics = "${topic}", subscriptionName = "s", subscriptionType = SubscriptionType.Key_Shared)
        void hear(Message<String> message) {
            heard.add(message.getKey() + "=" + message.getValue());
        }
    }

    public void declaredTopicIsMadeAndGrown() throws Exception {
        start(Provisioned.class, "partitions=2");
        holds(admin("/partitions").contains("\"partitions\":2"), "it was not made");
        context.close();
        start(Provisioned.class, "partitions=4");
        holds(admin("/partitions").contains("\"partitions\":4"), "it did not grow");
        Set<String> sent = new HashSet<>();
        for (String key : numbers(0, 20)) {
            this.<String>template().newMessage("v").withTopic(topic()).withMessageCustomizer(message -> message.key(key)).send();
            sent.add(key + "=v");
        }
        same(new HashSet<>(heard(20)), sent);
    }

    public static class Batching extends Application {
        @PulsarListener(topics = "${topic}", subscriptionName = "s", subscriptionType = SubscriptionType.Failover, batch = true)
        void hear(List<String> values) {
            heard.addAll(values);
        }
    }

    public void batchListenerWithACompressingProducer() throws Exception {
        start(Batching.class, "spring.pulsar.producer.compression-type=zstd");
        send(numbers(0, 200));
        same(heard(200), numbers(0, 200));
        awaitBacklog(0);
    }

    public static class Acking extends Application {
        private final Set<String> seen = new HashSet<>();

        @PulsarListener(topics = "${topic}", subscriptionName = "s", subscriptionType = SubscriptionType.Shared, ackMode = AckMode.MANUAL,
                properties = "negativeAckRedeliveryDelayMicros=10000")
        void hear(String value, Acknowledgement acknowledgement) {
            if (seen.add(value)) {
                acknowledgement.nack();
            } else {
                acknowledgement.acknowledge();
                heard.add(value);
            }
        }
    }

    public void manualAcksAndNacks() throws Exception {
        start(Acking.class);
        send(numbers(0, 5));
        same(new HashSet<>(heard(5)), new HashSet<>(numbers(0, 5)));
        awaitBacklog(0);
    }

    public static class Failing extends Application {
        @Bean
        static DeadLetterPolicy afterTwoRetries(Environment environment) {
            return DeadLetterPolicy.builder().maxRedeliverCount(2).deadLetterTopic(environment.getProperty("topic") + "-dead").build();
        }

        @PulsarListener(topics = "${topic}", subscriptionName = "s", subscriptionType = SubscriptionType.Shared, deadLetterPolicy = "afterTwoRetries",
                properties = "negativeAckRedeliveryDelayMicros=10000")
        void fail(Message<String> message) {
            heard.add(message.getRedeliveryCount());
            throw new IllegalStateException("as planned");
        }

        @PulsarListener(topics = "${topic}-dead", subscriptionName = "s")
        void hear(String value) {
            heard.add(value);
        }
    }

    public void pulsarsDeadLetters() throws Exception {
        start(Failing.class);
        send(List.of("poison"));
        same(heard(4), List.of(0, 1, 2, "poison"));
        awaitBacklog(0);
    }

    public static class Recovering extends Application {
        @Bean
        static PulsarConsumerErrorHandler<String> twoRetries(PulsarTemplate<String> template) {
            return new DefaultPulsarConsumerErrorHandler<>(
                    new PulsarDeadLetterPublishingRecoverer<>(template, (consumer, message) -> message.getTopicName() + "-dead"), new FixedBackOff(10, 2));
        }

        @PulsarListener(topics = "${topic}", subscriptionName = "s", pulsarConsumerErrorHandler = "twoRetries")
        void fail(String value) {
            throw new IllegalStateException("as planned");
        }

        @PulsarListener(topics = "${topic}-dead", subscriptionName = "s")
        void hear(String value) {
            heard.add(value);
        }
    }

    public void springsDeadLetters() throws Exception {
        start(Recovering.class);
        send(List.of("poison"));
        same(heard(1), List.of("poison"));
        awaitBacklog(0);
    }

    public static class Reading extends Application {
        @PulsarReader(topics = "${topic}", startMessageId = "earliest")
        void read(String value) {
            heard.add(value);
        }

        @PulsarListener(topicPattern = "${topic}-.*", subscriptionName = "s")
        void hear(String value) {
            heard.add(value);
        }
    }

    public void readerAndPattern() throws Exception {
        start(Reading.class);
        send(numbers(0, 3));
        same(heard(3), numbers(0, 3));
        template().send(topic() + "-new", "found");
        same(heard(1), List.of("found"));
    }
}
