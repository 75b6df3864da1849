<?xml version="1.0" encoding="UTF-8"?>
<!-- Spring Boot's starter for Pulsar. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>geminga</groupId>
  <artifactId>spring</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <parent>
    <groupId>org.springframework.boot</groupId>
    <artifactId>spring-boot-dependencies</artifactId>
    <version>3.5.16</version>
  </parent>

  <properties>
    <pulsar.version>4.0.9</pulsar.version>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.springframework.boot</groupId>
      <artifactId>spring-boot-starter-pulsar</artifactId>
    </dependency>
  </dependencies>
</project>
